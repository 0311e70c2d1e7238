"""The forked workers of `segment`: they read the corpus in parallel, and align while the parent writes.

They are forked rather than pooled, so that they inherit the corpus and the model without pickling.
"""

import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from boltons.iterutils import chunked

from a2lctc import Phrase, split_instruction
from alfred_ext.core.errors import UserError
from alfred_ext.core.parallel import count_usable_cores, iterate_in_subprocess
from alfred_ext.data.corpus import Corpus, build_corpus
from alfred_ext.data.layout import TEST_SPLITS, find_files
from alfred_ext.data.trajectory import Trajectory, read_trajectory

_MIN_FILES_PER_WORKER = 500
_MAX_WORKERS = 7
_CHUNK_SIZE = 32
_PHRASE_DECODER = msgspec.msgpack.Decoder(list[tuple[Phrase, ...]])  # Four times as fast as pickle.

Phrases = Mapping[tuple[str, ...], tuple[Phrase, ...]]
"""Maps an instruction's steps to its phrases."""


class PreloadedCorpus(NamedTuple):
    corpus: Corpus
    phrases: Phrases
    can_fork: bool = False
    """Whether the corpus was read by forked workers, so that forking again is safe and worthwhile."""


def preload_corpus(root: Path, split_file: Path | None, warm_up: Callable[[], object]) -> PreloadedCorpus:
    """Read the corpus and split its instructions in parallel. `warm_up` runs once the workers have started.

    The corpus equals that of `read_corpus`. Files that a worker failed on are read again, which reports their
    errors. Call this only before any thread has started, since it forks.
    """
    layout = find_files(root)
    paths = [file.path for file in layout.files if file.split not in TEST_SPLITS]
    chunks = chunked(paths, _CHUNK_SIZE)
    is_claimed = mmap.mmap(-1, len(chunks) + 1)  # Shared without a lock: a race only duplicates work.

    def read_unclaimed() -> Iterator[tuple[Trajectory, list[tuple[Phrase, ...]]]]:
        with suppress(UserError):
            for index, chunk in enumerate(chunks):
                if not is_claimed[index]:
                    is_claimed[index] = True
                    for trajectory in map(read_trajectory, chunk):
                        yield trajectory, [split_instruction(text.steps) for text in trajectory.annotations]

    def read_in_worker() -> Iterator[list[tuple[Trajectory, bytes]]]:
        # One message, because a full pipe would block the worker while the parent is busy.
        yield [(trajectory, msgspec.msgpack.encode(phrases)) for trajectory, phrases in read_unclaimed()]

    worker_count = min(count_usable_cores() - 1, len(paths) // _MIN_FILES_PER_WORKER, _MAX_WORKERS)
    with ExitStack() as stack:
        workers = [stack.enter_context(iterate_in_subprocess(read_in_worker())) for _ in range(worker_count)]
        warm_up()
        results = list(read_unclaimed())
        for worker in workers:
            with suppress(UserError):
                results += [(trajectory, _PHRASE_DECODER.decode(data)) for trajectory, data in next(worker)]
    trajectories = {trajectory.path: trajectory for trajectory, _ in results}
    phrases_by_steps = {
        annotation.steps: phrases
        for trajectory, phrase_lists in results
        for annotation, phrases in zip(trajectory.annotations, phrase_lists, strict=True)
    }
    corpus = build_corpus(root, layout, split_file, already_read=trajectories)
    return PreloadedCorpus(corpus, phrases_by_steps, bool(workers))
