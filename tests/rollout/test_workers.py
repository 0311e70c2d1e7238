"""Several processes share a run, and any of them may be killed."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from alfred_ext.core.file_io import lock_path
from alfred_ext.rollout import RolloutSettings, run_rollouts

MAX_EPISODES = 49


@pytest.fixture(scope="module")
def expected_results(small_sample, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    run_rollouts(
        RolloutSettings(expert=True, data=small_sample, split=("train",), limit=MAX_EPISODES), directory
    )
    return read_results(directory)


@pytest.fixture
def arguments(small_sample):
    selection = ["--data", str(small_sample), "--split", "train", "--limit", str(MAX_EPISODES)]
    return ["rollout", "--expert", *selection, "--out", "out"]


@pytest.fixture
def start_rollout(arguments):
    processes = []

    def start_process(*options, launcher=()):
        command = [sys.executable, *launcher, "-m", "alfred_ext", *arguments, *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        # A background job inherits an ignored SIGINT.
        processes.append(
            subprocess.Popen(
                command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
            )
        )
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def read_results(directory=Path("out")):
    (path,) = directory.glob("task_results_*")
    return path.read_text()


def get_record_mtimes():
    return {path: path.stat().st_mtime_ns for path in Path("out/episodes/train").glob("*.json")}


def wait_for_records(process):
    while len(get_record_mtimes()) < 3:
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("signal_number", "workers"), [(signal.SIGKILL, "1"), (signal.SIGKILL, "2"), (signal.SIGINT, "2")]
)
def test_a_killed_run_resumes_with_no_episode_lost_or_repeated(
    start_rollout, cli, arguments, expected_results, signal_number, workers
):
    process = start_rollout("--workers", workers)
    wait_for_records(process)
    process.send_signal(signal_number)
    output = process.communicate(timeout=60)[0]  # The pipe closes after all workers have exited.
    finished_records = get_record_mtimes()
    assert "Traceback" not in output
    assert 3 <= len(finished_records) < MAX_EPISODES
    assert f"after {len(finished_records)} already finished" in cli(*arguments)
    assert finished_records.items() <= get_record_mtimes().items()
    assert read_results() == expected_results
    assert (
        len({(entry["trial"], entry["repeat_idx"]) for entry in json.loads(expected_results)["successes"]})
        == MAX_EPISODES
    )


def test_remaining_worker_retries_the_jobs_of_a_killed_worker(start_rollout, expected_results):
    psutil = pytest.importorskip("psutil")
    process = start_rollout("--workers", "2")
    wait_for_records(process)
    os.kill(psutil.Process(process.pid).children()[0].pid, signal.SIGKILL)
    assert "Results are in" in process.communicate(timeout=120)[0]
    assert read_results() == expected_results


def test_locked_job_is_deferred_until_its_lock_is_released(cli, start_rollout, arguments, expected_results):
    cli(*arguments)
    locked_record, unlocked_record = sorted(get_record_mtimes())[:2]
    locked_record.unlink(), unlocked_record.unlink()
    with lock_path(Path("out/.locks/train") / locked_record.stem):
        process = start_rollout()
        while not unlocked_record.exists():
            assert process.poll() is None
            time.sleep(0.01)
        assert not locked_record.exists()
    assert process.wait(timeout=60) == 0
    assert read_results() == expected_results


def test_torchrun_ranks_share_the_jobs_and_write_one_result(start_rollout, expected_results):
    rendezvous = (
        "--nnodes=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    process = start_rollout(launcher=("-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2"))
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert output.count("Results are in") == 1
    assert read_results() == expected_results
