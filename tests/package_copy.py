"""An editable copy of the source packages, for tests of what a change to the code invalidates."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE_ROOT = Path(__file__).parents[1]


def copy_packages(destination):
    """Copy with modification times, so that numba's cached functions stay valid."""
    for name in ("a2lctc", "alfred_ext", "seq2seq"):
        shutil.copytree(SOURCE_ROOT / name, destination / name)
    return destination


def append_source(path, line):
    path.write_text(f"{path.read_text()}\n{line}\n")


def run_python(source_root, *arguments, **environment):
    """Run Python with `source_root` on its path, and return its stdout and stderr."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(source_root)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout
