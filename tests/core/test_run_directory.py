from pathlib import Path

import pytest

from alfred_ext.core.errors import BusyError, FingerprintMismatchError, UserError
from alfred_ext.core.run_directory import open_run_directory, read_metrics, read_settings, write_metrics
from tests.factories import read_all_files

RUN_DIRECTORY = Path("run")
MODES = ("create", "repeat", "resume", "extend", "overwrite")


def complete_run(seed, mode="repeat", **options):
    with open_run_directory("segment", RUN_DIRECTORY, {"seed": seed}, mode, **options) as directory:
        write_metrics(directory, {"seed": seed})


def interrupt_run(seed, mode):
    with pytest.raises(KeyboardInterrupt), open_run_directory("segment", RUN_DIRECTORY, {"seed": seed}, mode):
        raise KeyboardInterrupt


@pytest.mark.parametrize("mode", ["repeat", "resume"])
def test_finished_run_requires_an_equal_fingerprint_or_overwrite(mode):
    complete_run(0, mode, inputs="a")
    complete_run(0, mode, inputs="a")
    original_files = read_all_files(RUN_DIRECTORY)
    for seed, inputs in ((1, "a"), (0, "b")):
        with pytest.raises(FingerprintMismatchError, match="--overwrite" if mode == "repeat" else "--out"):
            complete_run(seed, mode, inputs=inputs)
    assert read_all_files(RUN_DIRECTORY) == original_files
    complete_run(1, "overwrite")
    assert read_metrics(RUN_DIRECTORY) == {"seed": 1}


@pytest.mark.parametrize("changed_group", [None, {"value": 1}, {"value": 0, "added": 1}])
def test_changed_settings_group_is_rejected(changed_group):
    complete_run({"value": 0})
    with pytest.raises(UserError, match="other settings"):
        complete_run(changed_group)


def test_interrupted_overwrite_leaves_no_previous_metrics_and_can_be_replaced():
    complete_run(0)
    interrupt_run(1, "overwrite")
    assert not (RUN_DIRECTORY / "metrics.json").exists()
    complete_run(2)
    assert read_metrics(RUN_DIRECTORY) == {"seed": 2}


def test_create_rejects_an_unfinished_run():
    interrupt_run(0, "create")
    with pytest.raises(UserError, match="already holds a run"):
        complete_run(0, "create")


def test_resume_merges_the_fingerprint_entries_of_several_processes():
    for rank in (0, 1):
        complete_run(0, "resume", inputs={f"rank {rank}": "a"}, is_shared=True)
    with pytest.raises(FingerprintMismatchError, match="other rank 0"):
        complete_run(0, "resume", inputs={"rank 0": "b"}, is_shared=True)


def test_extend_replaces_the_settings_only_on_success():
    complete_run(0, "extend")
    interrupt_run(1, "extend")
    assert read_settings(RUN_DIRECTORY)["seed"] == 0
    complete_run(1, "extend")
    assert read_settings(RUN_DIRECTORY)["seed"] == 1


@pytest.mark.parametrize("mode", MODES[1:])
def test_event_files_are_kept_only_when_a_run_continues(mode):
    complete_run(0)
    (RUN_DIRECTORY / "events.out.tfevents.1").touch()
    complete_run(0, mode)
    assert (RUN_DIRECTORY / "events.out.tfevents.1").exists() == (mode in ("resume", "extend"))


@pytest.mark.parametrize("mode", MODES)
def test_run_of_another_command_is_rejected(mode):
    complete_run(0)
    with (
        pytest.raises(UserError, match="a run of `alfred-ext segment`"),
        open_run_directory("align", RUN_DIRECTORY, {}, mode),
    ):
        pass


def test_locked_directory_keeps_its_settings():
    with (
        open_run_directory("segment", RUN_DIRECTORY, {"seed": 0}),
        pytest.raises(BusyError, match="another command"),
    ):
        complete_run(1, "overwrite")
    assert read_settings(RUN_DIRECTORY)["seed"] == 0


def test_model_file_without_settings_is_not_replaced():
    RUN_DIRECTORY.mkdir()
    (RUN_DIRECTORY / "aligner.safetensors").write_text("weights")
    with pytest.raises(UserError, match=r"already holds aligner\.safetensors"):
        complete_run(0)


def test_event_file_without_settings_is_not_deleted():
    RUN_DIRECTORY.mkdir()
    (RUN_DIRECTORY / "events.out.tfevents.1").touch()
    complete_run(0)
    assert (RUN_DIRECTORY / "events.out.tfevents.1").exists()


def test_extend_accepts_a_checkpoint_without_settings_and_writes_them_on_success():
    RUN_DIRECTORY.mkdir()
    (RUN_DIRECTORY / "last.safetensors").write_text("weights")
    for mode, checkpoint_name in (("extend", "other.safetensors"), ("create", "last.safetensors")):
        with pytest.raises(UserError, match=r"already holds last\.safetensors"):
            complete_run(0, mode, checkpoint_name=checkpoint_name)
    with open_run_directory(
        "train", RUN_DIRECTORY, {"seed": 0}, "extend", checkpoint_name="last.safetensors"
    ):
        assert not (RUN_DIRECTORY / "settings.json").exists()
    assert read_settings(RUN_DIRECTORY)["seed"] == 0
