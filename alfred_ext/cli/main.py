"""Dispatch commands and convert errors to messages. Imports are deferred to keep `--help` fast."""

import os
import signal
import sys
from contextlib import nullcontext, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType

COMMAND_GROUPS = {
    "Main tasks": {
        "segment": "find the sub-tasks in ALFRED's trajectories and store them there",
        "train": "train an agent",
        "rollout": "evaluate task success: the agent acts in AI2-THOR or the replica",
        "evaluate": "evaluate offline: the agent predicts the expert's actions",
        "pipeline": "run features, segment, train, evaluate and rollout in order",
    },
    "Get data": {
        "download": "download ALFRED and, optionally, AI2-THOR's scenes",
        "rooms": "import those scenes into the replica, the simulator that needs no Unity",
        "sample": "generate a small data set in ALFRED's format",
        "render": "write the RGB, depth and class images of demonstrations",
    },
    "Work with sub-tasks": {
        "align": "find the sub-tasks in any other corpus, given as JSON Lines",
        "export": "write stored sub-tasks as a table",
        "correct": "store the edits made to an exported table",
    },
    "Prepare training": {
        "perception": "train the network that gives the RGB agent classes and depth",
        "features": "extract and store frame features for the baseline agent",
        "import": "convert a checkpoint of the official ALFRED code",
    },
    "Analyse results": {
        "report": "write an HTML page about sub-tasks, one run, or two runs compared",
        "compare": "train agents under several conditions and seeds, and compare them",
        "reproduce": "score every segmentation method over several seeds",
    },
    "Learn what words look like": {
        "ground train": "learn a visual classifier for each word",
        "ground predict": "score new images for each learned word",
        "ground evaluate": "score the classifiers on held-out objects",
    },
    "Check this machine": {
        "doctor": "check versions, display, data and GPU",
        "benchmark": "time alignment, training, acting and feature extraction",
    },
}
"""Each command's summary, grouped by task in the order that `--help` shows."""

COMMANDS = [command for group in COMMAND_GROUPS.values() for command in group]


def import_command(command: str) -> ModuleType:
    """Import `alfred_ext.cli.a_b` for the command `a b`. It defines `Command` and `run(options)`."""
    return import_module(f"alfred_ext.cli.{command.replace(' ', '_')}")


def main(arguments: list[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv`) and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    for command in COMMANDS:
        words = command.split()
        if arguments[: len(words)] == words:
            try:
                return _run_command(command, arguments[len(words) :])
            except KeyboardInterrupt:
                print("\nInterrupted.", file=sys.stderr)
                return 130
    if arguments == ["--version"]:
        from importlib.metadata import version

        print(f"alfred-ext {version('alfred-ext')}")
        return 0
    if arguments[-1:] in (["-h"], ["--help"]):
        print(_format_usage())
        return 0
    command = " ".join(arguments[:2])
    error_message = f"\n\nerror: unknown command {command!r}; expected one of the above" if command else ""
    print(_format_usage() + error_message, file=sys.stderr)
    return 2


def _format_usage() -> str:
    sections = [
        f"{title}:" + "".join(f"\n  {command:<17}{summary}" for command, summary in group.items())
        for title, group in COMMAND_GROUPS.items()
    ]
    return "\n\n".join(
        ["usage: alfred-ext COMMAND [OPTIONS]", *sections, "`alfred-ext COMMAND --help` lists the options."]
    )


def _run_command(command: str, arguments: list[str]) -> int:
    from a2lctc.errors import AlignmentError
    from alfred_ext.cli.options import parse
    from alfred_ext.cli.process import tune_process
    from alfred_ext.core.errors import UserError, describe_corrupt_numba_cache
    from alfred_ext.core.output_files import check_output
    from seq2seq.errors import AgentError

    tune_process()
    module = import_command(command)
    try:
        options = parse(module.Command, command, arguments)
        output = getattr(options, "output", None)
        if isinstance(output, Path) and output.is_file():
            check_output(output, [options.config])
        # Keep log messages out of the results when --output is standard output.
        with redirect_stdout(sys.stderr) if _is_standard_output(output) else nullcontext():
            return module.run(options) or 0
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        return 128 + signal.SIGPIPE
    except (UserError, AlignmentError, AgentError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Exception as error:
        if (message := describe_corrupt_numba_cache(error)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1


def _is_standard_output(output: object) -> bool:
    if not (isinstance(output, Path) and output.exists()) or output.is_char_device():
        return False
    return os.path.samestat(output.stat(), os.fstat(1))
