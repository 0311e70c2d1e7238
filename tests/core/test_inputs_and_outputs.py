"""Non-regular input files, edited output files and output formats."""

import csv
import json
import os
import resource
import subprocess
from pathlib import Path

import pytest

from a2lctc.aligner import Aligner
from alfred_ext.core.tables import read_table
from tests.factories import build_command_line
from tests.grounding.conftest import write_toy_dataset

INPUT_LINE = json.dumps({"phrases": ["-1 left", "take"], "actions": ["left", "take"]}) + "\n"
ALIGN_ARGUMENTS = ("align", "in.jsonl", "--method", "uniform")


@pytest.fixture(params=["align", "export", "predict"])
def command(request, cli, tmp_path):
    """The arguments of a command that takes --output."""
    if request.param == "align":
        Path("in.jsonl").write_text(INPUT_LINE)
        return ALIGN_ARGUMENTS
    if request.param == "export":
        request.getfixturevalue("segment")("--method", "uniform")
        return "export", "--data", request.getfixturevalue("data"), "--name", "uniform"
    toy_dataset = write_toy_dataset(tmp_path / "toys")
    cli("ground", "train", *toy_dataset.options, "--out", "run")
    return "ground", "predict", "--run", "run", "--images", toy_dataset.images / "red_disc"


def test_edited_output_is_replaced_only_with_overwrite(cli, command):
    output = Path("out.csv")
    cli(*command, "--output", output)
    original_content = output.read_bytes()
    cli(*command, "--output", output)
    output.write_bytes(original_content + b"edited\r\n")
    assert "out.csv exists and may contain edits" in cli(*command, "--output", output, status=1)
    assert output.read_bytes() == original_content + b"edited\r\n"
    cli(*command, "--output", output, "--overwrite")
    assert output.read_bytes() == original_content


def test_output_has_the_format_of_its_suffix(cli, command):
    for name in ("out.csv", "out.TSV", "out.jsonl"):
        cli(*command, "--output", name)
    rows = list(csv.reader(Path("out.csv").read_text().splitlines()))
    assert list(csv.reader(Path("out.TSV").read_text().splitlines(), delimiter="\t")) == rows
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert sum(len(line.get("subtasks", [line])) for line in lines) == len(rows) - 1
    for name in ("out.parquet", "out.xlsx", "out.json", "out.csv.gz"):
        assert "cannot write the format" in cli(*command, "--output", name, status=1)
        assert not Path(name).exists()


def test_unedited_output_is_replaced_by_new_results(cli):
    for line_count in (1, 2):
        Path("in.jsonl").write_text(INPUT_LINE * line_count)
        cli(*ALIGN_ARGUMENTS, "--output", "out.jsonl")
        assert len(Path("out.jsonl").read_text().splitlines()) == line_count


@pytest.mark.parametrize("name", ["in.jsonl", "out.jsonl"])
def test_edit_during_alignment_is_kept(cli, monkeypatch, name):
    original_explain = Aligner.explain

    def edit_and_explain(aligner, episodes):
        Path(name).write_text(INPUT_LINE * 2)
        return original_explain(aligner, episodes)

    Path("in.jsonl").write_text(INPUT_LINE)
    monkeypatch.setattr(Aligner, "explain", edit_and_explain)
    cli(*ALIGN_ARGUMENTS, "--output", name, status=1)
    assert Path(name).read_text() == INPUT_LINE * 2


def test_exported_lines_open_in_the_report(cli, segment, data):
    segment("--method", "uniform")
    cli("export", "--data", data, "--name", "uniform", "--output", "out.jsonl")
    cli("report", "--data", "out.jsonl", "--output", "page.html")
    assert "trial_17/1" in Path("page.html").read_text()


def test_escaped_formula_is_read_back_as_text(cli):
    Path("in.jsonl").write_text(INPUT_LINE)
    cli(*ALIGN_ARGUMENTS, "--output", "out.csv")
    header, [(_, cells), _] = read_table(Path("out.csv"), ["id", "text"], str)
    assert cells[header.index("text")] == "-1 left"


def run_with_limits(*arguments, **options):
    """Run a command with a timeout and a memory limit, so that an unbounded read fails the test."""
    return subprocess.run(
        build_command_line(*arguments),
        capture_output=True,
        text=True,
        timeout=30,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)),
        **options,
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ("align", "/dev/zero", "--output", "out"),
        (*ALIGN_ARGUMENTS, "--kinds", "/dev/zero", "--output", "out"),
        (*ALIGN_ARGUMENTS, "--config", "/dev/zero", "--output", "out"),
        ("correct", "/dev/zero", "--data", "."),
    ],
)
def test_device_input_is_rejected(arguments):
    Path("in.jsonl").write_text(INPUT_LINE)
    result = run_with_limits(*arguments)
    assert result.stderr.startswith("error: /dev/zero: cannot read") and "not a regular file" in result.stderr


def test_named_pipe_in_the_data_directory_is_rejected(data, files):
    files[0].unlink()
    os.mkfifo(files[0])
    result = run_with_limits("export", "--data", data, "--output", "out.csv")
    assert f"{files[0]}: cannot read an ALFRED trajectory: not a regular file" in result.stderr


@pytest.mark.parametrize("line_count, status", [(2, 0), (3, 1)])
def test_pipe_is_read_up_to_a_limit(cli, monkeypatch, line_count, status):
    monkeypatch.setattr("alfred_ext.core.file_io._MAX_PIPE_BYTES", 2 * len(INPUT_LINE))
    read_end, write_end = os.pipe()
    os.write(write_end, INPUT_LINE.encode() * line_count)
    os.close(write_end)
    message = cli("align", f"/dev/fd/{read_end}", "--method", "uniform", "--output", "out", status=status)
    os.close(read_end)
    assert ("the pipe exceeds" if status else "Aligned 2 episodes") in message
