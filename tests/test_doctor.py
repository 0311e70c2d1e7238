import re

import pytest

from alfred_ext.worlds import requirements

pytest.importorskip("ai2thor")


def parse_statuses(output):
    return {
        subject: status
        for status, subject in re.findall(r"^(ok|note|problem) +(.+?)  ", output, re.MULTILINE)
    }


def test_valid_installation_passes_all_checks(cli, script, small_sample):
    script("xdpyinfo", shell="exit 0")
    output = cli("doctor", "--data", small_sample, "--player", script("player", shell="exit 0"))
    assert {
        parse_statuses(output)[subject]
        for subject in ("versions", "data", "layouts", "display", "THOR player")
    } == {"ok"}
    assert "valid_seen 21" in output
    assert "not ALFRED" in output


def test_thor_errors_are_problems_only_with_world_thor(cli, script, monkeypatch):
    script("xdpyinfo", shell="exit 1")
    monkeypatch.setattr(requirements, "version", (requirements.PINNED_VERSIONS | {"ai2thor": "5.0.0"}).get)
    assert parse_statuses(cli("doctor"))["display"] == "note"
    output = cli("doctor", "--world", "thor", status=1)
    assert parse_statuses(output)["display"] == parse_statuses(output)["THOR client"] == "problem"
    assert "pip install ai2thor==2.1.0" in output
    assert "Xvfb" in output


def test_parent_of_the_data_directory_suggests_the_correct_path(cli, small_sample):
    output = cli("doctor", "--data", small_sample.parent, "--player", "stand-in", status=1)
    assert f"Did you mean --data {small_sample}" in output
