"""Test the top-level command line, the wheel and the manual."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import msgspec
import pytest

from alfred_ext.cli import train
from alfred_ext.cli.main import COMMANDS, import_command, main
from alfred_ext.cli.options import parse

REPOSITORY_ROOT = Path(__file__).parents[1]
MANUAL_PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
FLAG_REFERENCE = REPOSITORY_ROOT / "docs/flags.md"
FLAG_PATTERN = r"--[a-z][\w-]*"


def read_help(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    return re.sub(r"\x1b\[[0-9;]*m|│", "", capsys.readouterr().out)


def test_help_lists_every_command_with_the_main_tasks_first(cli):
    commands = re.findall(r"^  (\w+(?: \w+)?)  ", cli("--help"), re.MULTILINE)
    assert commands[:4] == ["segment", "train", "rollout", "evaluate"]
    modules = [
        path
        for path in (REPOSITORY_ROOT / "alfred_ext/cli").glob("*.py")
        if "class Command(" in path.read_text()
    ]
    assert sorted(command.replace(" ", "_") for command in commands) == sorted(path.stem for path in modules)


def test_unknown_command_is_named_in_the_error(cli):
    assert "unknown command 'segmnet'" in cli("segmnet", status=2)


def test_help_does_not_load_torch():
    program = (
        "import sys, contextlib\n"
        "from alfred_ext.cli.main import COMMANDS, main\n"
        "for command in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([*command.split(), '--help'])\n"
        "assert not {'torch', 'numba', 'sklearn'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_has_help_text(command):
    from tyro._docstrings import get_field_docstring

    def find_undocumented_fields(schema):
        for field in msgspec.structs.fields(schema):
            if hasattr(field.type, "__struct_fields__"):
                yield from find_undocumented_fields(field.type)
            elif not get_field_docstring(schema, field.name, ()):
                yield field.name

    assert not list(find_undocumented_fields(import_command(command).Command))


@pytest.mark.parametrize("name", [path.stem for path in (REPOSITORY_ROOT / "configs").glob("*.toml")])
def test_bundled_configs_load_from_any_directory(name):
    options = parse(train.Command, "train", ["--config", f"configs/{name}.toml", "--seed", "3"])
    assert options.training.seed == 3
    assert (options.model == train.Command().model) == (name == "alfred")


def test_wheel_contains_every_package_file(tmp_path):
    directories, source_directory = ("a2lctc", "seq2seq", "alfred_ext", "configs"), tmp_path / "source"
    for directory in directories:
        shutil.copytree(
            REPOSITORY_ROOT / directory,
            source_directory / directory,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    expected_paths = {
        re.sub("^configs", "alfred_ext/configs", str(file.relative_to(source_directory)))
        for file in source_directory.rglob("*.*")
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, source_directory)
    build_program = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run(
        [sys.executable, "-c", build_program], cwd=source_directory, check=True, capture_output=True
    )
    with zipfile.ZipFile(next((source_directory / "dist").iterdir())) as wheel:
        assert expected_paths <= set(wheel.namelist())


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in MANUAL_PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_manual_python_examples_run(page, capsys):
    namespace = {}
    for block in find_code_blocks(page, "python"):
        exec(block, namespace)
        output = capsys.readouterr().out
        for line in re.findall(r"^# -> (.*)", block, re.MULTILINE):
            assert line in output


def list_anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=lambda page: page.name)
def test_manual_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=lambda page: page.name)
def test_manual_commands_use_existing_flags(page, capsys):
    text = page.read_text().replace("\\\n", " ")
    for command, arguments in re.findall(rf"^alfred-ext ({'|'.join(COMMANDS)})\b(.*)", text, re.MULTILINE):
        flags = {word for word in shlex.split(arguments, comments=True) if word.startswith("--")}
        assert flags <= set(re.findall(FLAG_PATTERN, read_help(command, capsys)))


def test_manual_mentions_only_flags_in_the_reference():
    known_flags = set(re.findall(FLAG_PATTERN, FLAG_REFERENCE.read_text()))
    known_flags |= {f"--no-{flag[2:]}" for flag in known_flags}
    # These belong to ALFRED's official code, torchrun and TensorBoard.
    known_flags |= {"--zero_goal", "--zero_instr", "--nproc-per-node", "--logdir"}
    for page in MANUAL_PAGES:
        assert set(re.findall(FLAG_PATTERN, page.read_text())) <= known_flags, page.name


def test_manual_lists_only_importable_names():
    section = (REPOSITORY_ROOT / "docs/extending.md").read_text().partition("## Other interfaces")[2]
    rows = re.findall(r"^\| `(alfred_ext[\w.]*)`.*?\|(.*)", section, re.MULTILINE)
    assert rows
    for package, names in rows:
        for name in re.findall(r"`([\w.]+)`", names):
            module, _, attribute = f"{package}.{name}".rpartition(".")
            assert hasattr(import_module(module), attribute), f"{package}.{name}"


def test_flag_reference_is_current():
    script = runpy.run_path(str(REPOSITORY_ROOT / "scripts/build_flag_reference.py"))
    assert FLAG_REFERENCE.read_text() == script["build_reference"](), "run scripts/build_flag_reference.py"
