"""Worker processes terminate silently, and report an error once."""

import os
import time
from functools import partial
from pathlib import Path

import pytest

from alfred_ext.core.errors import UserError
from alfred_ext.core.parallel import iterate_in_subprocess, run_workers


class SlowFinalizer:
    def __del__(self):
        Path(f"started-{os.getpid()}").touch()
        time.sleep(60)


def run_finalizer():
    """An exception that a signal handler raised here would be printed and ignored."""
    SlowFinalizer()


def raise_error(error_type):
    raise error_type("bad value")


def test_workers_terminate_silently_inside_a_finalizer(capfd):
    run_workers(run_finalizer, 2, lambda: len(list(Path().glob("started-*"))) == 2)
    assert capfd.readouterr().err == ""
    for path in Path().glob("started-*"):
        with pytest.raises(ProcessLookupError):
            os.kill(int(path.name.removeprefix("started-")), 0)


@pytest.mark.parametrize(("raised_type", "expected_type"), [(UserError, UserError), (KeyError, RuntimeError)])
def test_worker_error_is_raised_in_the_parent_and_not_printed(capfd, raised_type, expected_type):
    with pytest.raises(expected_type, match="bad value"):
        run_workers(partial(raise_error, raised_type), 2, lambda: False)
    assert capfd.readouterr().err == ""


def test_subprocess_yields_its_items_and_then_its_error():
    def generate_items():
        yield os.getpid()
        raise KeyError("bad value")

    with iterate_in_subprocess(generate_items()) as items:
        assert next(items) != os.getpid()
        with pytest.raises(KeyError, match="bad value"):
            next(items)


def test_workers_that_exit_without_a_result_are_reported():
    with pytest.raises(UserError, match=r"every worker exited early \(status 3\)"):
        run_workers(partial(os._exit, 3), 2, lambda: False)
