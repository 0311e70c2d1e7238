"""Core counts, torchrun ranks, worker processes, and a job queue that is shared through file locks."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Generic, TypeVar

from alfred_ext.core.errors import BusyError, UserError, describe_corrupt_numba_cache
from alfred_ext.core.file_io import lock_path
from seq2seq.errors import AgentError

Item = TypeVar("Item")
Job = TypeVar("Job")

_POLL_INTERVAL_SECONDS = 0.05


def count_usable_cores() -> int:
    """Count the cores in this process's affinity mask, which a batch scheduler may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_cores_per_rank() -> int:
    """Divide the usable cores among torchrun's processes on this machine."""
    return max(1, count_usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def get_rank() -> int:
    return int(os.environ.get("RANK", "0"))


def get_rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


class JobQueue(Generic[Job]):
    """Assigns each job to one process. Locks are released on exit, so a killed process's jobs are retried."""

    def __init__(
        self, jobs: Iterable[Job], is_finished: Callable[[Job], bool], get_lock_path: Callable[[Job], Path]
    ) -> None:
        self._is_finished, self._get_lock_path = is_finished, get_lock_path
        self._pending, self._deferred = deque(jobs), deque[Job]()
        self._locks: dict[Path, ExitStack] = {}

    def acquire_job(self, wait: bool) -> Job | None:
        """Lock the next unfinished job. With `wait`, None means that every job is finished."""
        while self._pending or (wait and self._deferred):
            if not self._pending:
                time.sleep(_POLL_INTERVAL_SECONDS)
                self._pending, self._deferred = self._deferred, self._pending
            if self._is_finished(job := self._pending.popleft()):
                continue
            path = self._get_lock_path(job)
            with ExitStack() as lock, suppress(BusyError):
                lock.enter_context(lock_path(path, wait=False))
                if not self._is_finished(job):
                    self._locks[path] = lock.pop_all()
                    return job
            self._deferred.append(job)
        return None

    def release_job(self, job: Job) -> None:
        self._locks.pop(self._get_lock_path(job)).close()

    def close(self) -> None:
        while self._locks:
            self._locks.popitem()[1].close()


class _Worker:
    """A new interpreter, not a fork, so it inherits none of the parent's locks, threads or CUDA state."""

    def __init__(self, thread_count: int) -> None:
        self.connection, child_connection = Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=child_connection.fileno(),
                env=os.environ
                | {"OMP_NUM_THREADS": str(thread_count), "PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C interrupts only the parent.
            )

    def poll_exit_status(self) -> int | None:
        if self._process.returncode is None and self._process.poll() is not None:
            self._kill_process_group()  # The worker's simulator subprocess may still be running.
        return self._process.returncode

    def raise_reported_error(self) -> None:
        try:
            error = self.connection.recv() if self.connection.poll() else None
        except (EOFError, ConnectionError):
            return
        if error is not None:
            raise error

    def close(self) -> None:
        if self._process.returncode is None:
            self._kill_process_group()
            self._process.wait()
        self.connection.close()

    def _kill_process_group(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def run_workers(task: Callable[[], None], worker_count: int, is_complete: Callable[[], bool]) -> None:
    """Run the picklable `task` in `worker_count` processes until `is_complete()`, and re-raise its errors.

    Workers are terminated by SIGKILL, so `task` must write its results atomically.
    """
    with ExitStack() as stack:
        workers = []
        for _ in range(worker_count):
            workers.append(_Worker(max(1, count_cores_per_rank() // worker_count)))
            stack.callback(workers[-1].close)
        for worker in workers:
            with suppress(ConnectionError):  # Reported below, with its exit status.
                worker.connection.send(task)
        while True:
            statuses = [worker.poll_exit_status() for worker in workers]
            if is_complete():
                return
            for worker in workers:
                worker.raise_reported_error()
            if None not in statuses:
                raise UserError(
                    f"every worker exited early (status {statuses[0]}), perhaps for lack of memory. "
                    "Finished jobs are kept: run the command again, with the same --out, to resume"
                )
            time.sleep(_POLL_INTERVAL_SECONDS)


@contextmanager
def iterate_in_subprocess(items: Iterable[Item]) -> Iterator[Iterator[Item]]:
    """Evaluate the lazy iterable `items` in a forked process, which is killed when the context exits.

    The returned iterator re-raises the worker's exceptions, and raises `UserError` if the worker dies.
    No item may be None, which is the end-of-iteration sentinel.
    """
    context = get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send_items() -> None:
        receiver.close()  # Otherwise `send` would block forever after the parent is killed.
        with suppress(KeyboardInterrupt, BrokenPipeError):
            try:
                for item in items:
                    sender.send(item)
                sender.send(None)
            except Exception as error:
                error.add_note(traceback.format_exc())
                sender.send(error)

    def receive_item() -> Item:
        try:
            message = receiver.recv()
        except (EOFError, OSError):
            raise UserError(f"worker process {worker.pid} was killed; run the command again") from None
        if isinstance(message, Exception):
            raise message
        return message

    worker = context.Process(target=send_items, daemon=True)
    with sender:
        worker.start()
    try:
        yield iter(receive_item, None)
    finally:
        worker.kill()
        worker.join()
        receiver.close()


def _exit_on_disconnect(connection: Connection) -> None:
    """Kill this process group when the parent exits. Unlike other signals, SIGKILL prints no traceback."""
    connection.poll(None)
    os.killpg(0, signal.SIGKILL)


def _run_task() -> None:
    connection = Connection(os.dup(sys.stdin.fileno()))
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())  # Hide the pipe from subprocesses.
    try:
        pickled_task = connection.recv_bytes()
    except (EOFError, OSError):
        return
    threading.Thread(target=_exit_on_disconnect, args=[connection], daemon=True).start()
    gc.set_threshold(200_000)  # Otherwise the collector repeatedly traverses torch and the corpus.
    try:
        pickle.loads(pickled_task)()
    except Exception as error:
        is_user_error = isinstance(error, UserError | AgentError | OSError)
        message = str(error) if is_user_error else describe_corrupt_numba_cache(error)
        details = f"a worker raised an exception:\n{traceback.format_exc()}"
        with suppress(ConnectionError):
            connection.send(RuntimeError(details) if message is None else UserError(message))


if __name__ == "__main__":
    _run_task()
