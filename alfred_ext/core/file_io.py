"""Typed reads, atomic writes and advisory locks."""

import fcntl
import io
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from boltons.fileutils import atomic_save
from platformdirs import user_cache_path

from alfred_ext.core.console import log_message
from alfred_ext.core.errors import BusyError, UserError

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_DESCRIPTOR_DIRECTORIES = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
_MAX_PIPE_BYTES = 2**30


def to_optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def get_cache_directory() -> Path:
    """Return $ALFRED_EXT_CACHE, or the platform's user cache directory if it is unset."""
    return Path(os.environ.get("ALFRED_EXT_CACHE") or user_cache_path("alfred-ext")).expanduser().absolute()


@contextmanager
def wrap_read_errors(source: Path | str, description: str) -> Iterator[None]:
    """Convert read and decode errors to a `UserError` that names `source` and the expected `description`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{source}: cannot read {description}: {error.strerror or error}") from error
    except MemoryError as error:
        raise UserError(f"{source}: cannot read {description}: it exceeds the available memory") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{source}: not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{source}: not {description}: {error}") from error


def check_regular_file(path: Path) -> None:
    """Raise `OSError` for a device, which may never reach EOF, and for a pipe, which may block in `open`."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError("not a regular file")


def read_bytes(path: Path, allow_pipe: bool = False) -> bytes:
    """Read a regular file or, with `allow_pipe`, a pipe of up to `_MAX_PIPE_BYTES`."""
    if allow_pipe and path.is_fifo():
        with path.open("rb") as pipe:
            content = pipe.read(_MAX_PIPE_BYTES + 1)
        if len(content) > _MAX_PIPE_BYTES:
            raise OSError(f"the pipe exceeds {_MAX_PIPE_BYTES:,} bytes; save the input to a file")
        return content
    check_regular_file(path)
    with io.FileIO(path) as file:  # Unbuffered, which saves system calls.
        return file.readall()


def read_text(path: Path, description: str, allow_pipe: bool = False) -> str:
    with wrap_read_errors(path, description):
        text = read_bytes(path, allow_pipe).decode("utf-8-sig")
    if not text or text.isspace():
        raise UserError(f"{path}: not {description}: the file is empty")
    return text


def read_json(path: Path, schema: type[T], description: str, allow_pipe: bool = False) -> T:
    with wrap_read_errors(path, description):
        return msgspec.json.decode(read_text(path, description, allow_pipe), type=schema)


def read_pickle(
    path: Path, description: str, expected_content: str, classes: Sequence[tuple[type, str]] = ()
) -> Any:
    """Load a `torch.save` file without executing pickled code.

    Allow only tensors, built-in containers and `classes`, given as (class, qualified name in the pickle).
    """
    import torch  # Slow to import.

    try:
        check_regular_file(path)
        with torch.serialization.safe_globals(list(classes)):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A corrupt pickle can raise any exception type.
        cause = f"damaged, or holds more than {expected_content}"
        if isinstance(error, OSError):
            cause = error.strerror or str(error)
        raise UserError(f"{path}: cannot read {description}: {cause}") from error


def _get_status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_stream(path: Path, status: os.stat_result | None = None) -> bool:
    """Return whether `path` is a device, a pipe, or a file descriptor's alias such as /dev/stdout."""
    if not (status := status or _get_status(path)):
        return False
    if stat.S_ISREG(status.st_mode):
        return path.is_absolute() and path.parent in _DESCRIPTOR_DIRECTORIES
    return not stat.S_ISDIR(status.st_mode)


def is_read_only(path: Path, status: os.stat_result | None = None) -> bool:
    """Return whether `path` lacks write permission. The mode bits also apply to root."""
    return not ((status or path.stat()).st_mode & 0o222 and os.access(path, os.W_OK))


def write_bytes(path: Path, content: bytes) -> None:
    """Replace `path` atomically, preserving its mode and owner and following symlinks. Append to a stream."""
    try:
        status = _get_status(path)
        if status and is_stream(path, status):
            with path.open("ab") as stream:
                stream.write(content)
        else:
            _replace_file(path.resolve() if path.is_symlink() else path, content, status)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"{path}: cannot write: {error.strerror or error}") from error


def _replace_file(path: Path, content: bytes, status: os.stat_result | None) -> None:
    if status is None:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif is_read_only(path, status):
        raise PermissionError("it is read-only")
    try:
        with atomic_save(
            str(path), overwrite_part=True, file_perms=status and stat.S_IMODE(status.st_mode)
        ) as file:
            if status:
                with suppress(
                    OSError
                ):  # Only root may set the owner, but any group member may set the group.
                    os.fchown(file.fileno(), -1, status.st_gid)
                    os.fchown(file.fileno(), status.st_uid, -1)
            file.write(content)
    except BaseException:
        with suppress(OSError):  # `atomic_save` leaves the temporary file if its final flush fails.
            Path(f"{path}.part").unlink()
        raise


def to_builtins(value: Any) -> Any:
    """Convert structs, dataclasses and paths to dictionaries, lists and strings."""
    return msgspec.to_builtins(value, enc_hook=str)


def to_json_value(value: object) -> Any:
    """Return `value` as it would be read back from a JSON file, with lists in place of tuples."""
    return msgspec.json.decode(msgspec.json.encode(to_builtins(value)))


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(to_builtins(value))) + b"\n")


@contextmanager
def lock_path(path: Path, wait: bool = True, quiet: bool = False) -> Iterator[None]:
    """Hold an exclusive `flock` on an existing directory, or on a file, which is created if it is missing.

    If another process holds the lock, raise `BusyError` or, with `wait`, block and log that unless `quiet`.
    `filelock` is not used: it cannot lock a directory, so it would leave files in the user's data.
    """
    if path.is_dir():
        descriptor = os.open(path, os.O_RDONLY)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise BusyError(f"another command is writing to {path}") from None
            if not quiet:
                log_message(f"Waiting for another command that holds {path}")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
