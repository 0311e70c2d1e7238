"""Test data outside the repository, located through environment variables."""

import os
import shutil
from pathlib import Path

import pytest


def require_directory(variable_name, description):
    """Skip the test if `variable_name` is unset."""
    if not (directory := os.environ.get(variable_name)):
        pytest.skip(f"set {variable_name} to {description}")
    return Path(directory)


def copy_trials(real_data, room_number, **trial_counts):
    """Copy `trial_counts[split]` of the room's simplest training trials to trials/SPLIT; return trials/."""
    source_directory = real_data / "json_2.1.0" / "train"
    trials = iter(sorted(source_directory.glob(f"pick_and_place_simple-*-{room_number}/*")))
    for split, trial_count in trial_counts.items():
        for trial in (next(trials) for _ in range(trial_count)):
            shutil.copytree(trial, Path("trials", split, trial.relative_to(source_directory)))
    return Path("trials")
