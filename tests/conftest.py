from pathlib import Path

import pytest
from hypothesis import settings

from alfred_ext.cli.main import main
from tests.external_data import require_directory
from tests.factories import write_data

pytest_plugins = ["tests.world_fixtures", "tests.scene_fixtures", "tests.task_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ALFRED_DATA", raising=False)
        patch.setenv("ALFRED_EXT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    """The directory with json_2.1.0/, oct21.json and layouts/. Tests must not modify it."""
    return require_directory("ALFRED_TEST_DATA", "the output directory of `alfred-ext download`")


@pytest.fixture
def thor_client(tmp_path, monkeypatch):
    """AI2-THOR's client, with its files outside the user's home directory."""
    client = pytest.importorskip("ai2thor.controller")
    monkeypatch.setattr(client.Controller, "base_dir", lambda _: str(tmp_path / "ai2thor"))


@pytest.fixture
def cli(capsys):
    """Run a command, check its exit status and return its stdout and stderr."""

    def run_command(*arguments, status=0):
        result = main([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert result == status, output
        return output

    return run_command


TINY_CONFIG = """
[model]
embedding_size = 8
encoder_size = 8
vision_channels = [4, 4]
vision_size = 8
mask_channels = 4
coarse_masks = true
[training]
epochs = 2
batch_size = 4
rate = 0.01
"""


@pytest.fixture
def data(tmp_path):
    return tmp_path / "données alfred"


@pytest.fixture
def files(data):
    return write_data(data)


@pytest.fixture
def segment(cli, data, files):
    """Run `segment` on the small data set, with few training steps."""
    return lambda *arguments, **options: cli(
        "segment", "--data", data, "--min-steps", 10, *arguments, **options
    )


@pytest.fixture
def tiny():
    Path("tiny.toml").write_text(TINY_CONFIG)
    return Path("tiny.toml").resolve()


@pytest.fixture
def train(cli, data, files, tiny):
    return lambda *arguments, **options: cli("train", "--data", data, "--config", tiny, *arguments, **options)
