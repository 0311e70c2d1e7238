"""Score the default aligner and the even split on corpora with true boundaries.

Usage: benchmark_aligner.py [--alfred DATA SPLITS] [--seed SEED] [CORPUS.jsonl[.xz] ...]

A corpus is an input of `alfred-ext align` whose `gold` has a span per step or phrase, or an index per action
(null if unknown). A corpus with nulls is scored by its labelled actions, and any other by EM. The generated
corpora always run. The exit status is 1 if the aligner scores below the even split on any corpus, or if fewer
than 85% of its confident spans are exact.
"""

import argparse
import json
import lzma
import random
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from a2lctc import Aligner, Episode, Settings, Subtask, make_episode
from alfred_ext.data.corpus import read_corpus
from alfred_ext.segmenting.metrics import score_split
from alfred_ext.segmenting.segmenter import Segmenter

MIN_CONFIDENCE, MIN_CONFIDENT_EM = 0.9, 85.0


class Example(NamedTuple):
    episode: Episode
    phrase_labels: list[int]
    """The index of each phrase's gold segment."""
    action_labels: list[int | None]


class Result(NamedTuple):
    score: float
    confident_percentage: float
    confident_em: float | None


def parse_example(line: dict[str, Any]) -> Example:
    episode = make_episode(
        None if "phrases" in line else line["instruction"],
        line["actions"],
        phrases=line.get("phrases"),
        objects=line.get("objects", ()),
    )
    labels, has_steps = line["gold"], not isinstance(line.get("phrases", line.get("instruction")), str)
    if labels and isinstance(labels[0], list):
        labels = [index for index, (start, end) in enumerate(labels) for _ in range(start, end)]
    phrase_labels = [phrase.step if has_steps else index for index, phrase in enumerate(episode.phrases)]
    return Example(episode, phrase_labels, labels)


def read_examples(path: Path) -> list[Example]:
    content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    return [parse_example(json.loads(line)) for line in content.splitlines() if line.strip()]


def generate_turns_and_walks(min_length: int, max_length: int) -> list[Example]:
    """Generate "turn left, walk to the door", with walks of `min_length` to `max_length` actions."""
    rng, examples = random.Random(0), []
    for _ in range(200):
        segments = []
        for turn in rng.choices(["left", "right"], k=rng.randint(2, 4)):
            target, length = rng.choice(["door", "window", "desk"]), rng.randint(min_length, max_length)
            segments += [(f"turn {turn}", [turn]), (f"walk to the {target}", ["forward"] * length)]
        line = {
            "instruction": ", ".join(text for text, _ in segments),
            "actions": [action for _, actions in segments for action in actions],
            "gold": [index for index, (_, actions) in enumerate(segments) for _ in actions],
        }
        examples.append(parse_example(line))
    return examples


def score_alignments(examples: Sequence[Example], alignments: Sequence[Sequence[Subtask]]) -> Result:
    action_outcomes, segment_outcomes, confident_outcomes = [], [], []
    for (_, phrase_labels, action_labels), subtasks in zip(examples, alignments, strict=True):
        labelled_subtasks = list(zip(phrase_labels, subtasks, strict=True))
        predicted = [label for label, subtask in labelled_subtasks for _ in range(subtask.start, subtask.end)]
        pairs = [pair for pair in zip(predicted, action_labels, strict=True) if pair[1] is not None]
        inexact_labels = {label for pair in pairs if pair[0] != pair[1] for label in pair}
        action_outcomes += [actual == expected for actual, expected in pairs]
        segment_outcomes += [label not in inexact_labels for label in set(phrase_labels)]
        confident_outcomes += [
            label not in inexact_labels
            for label, subtask in labelled_subtasks
            if (subtask.confidence or 0) >= MIN_CONFIDENCE
        ]
    is_partly_labelled = any(None in example.action_labels for example in examples)
    return Result(
        100 * fmean(action_outcomes if is_partly_labelled else segment_outcomes),
        100 * len(confident_outcomes) / sum(map(len, alignments)),
        100 * fmean(confident_outcomes) if confident_outcomes else None,
    )


def iterate_corpora(paths: Sequence[Path]) -> Iterator[tuple[str, list[Example]]]:
    for lengths in ((2, 6), (5, 40)):
        yield "turn and walk, {} to {}".format(*lengths), generate_turns_and_walks(*lengths)
    for path in paths:
        yield path.name.partition(".")[0], read_examples(path)


def benchmark_corpus(name: str, examples: Sequence[Example], seed: int) -> bool:
    """Print one table row, and return whether the corpus passes."""
    episodes, start_time = [example.episode for example in examples], time.process_time()
    aligner = Aligner.fit(episodes, Settings(seed=seed))
    result, seconds = score_alignments(examples, aligner.align(episodes)), time.process_time() - start_time
    even_split = Aligner.fit(episodes, Settings(method="uniform", merge_runs=False))
    baseline = score_alignments(examples, even_split.align(episodes))
    confident_em = "" if result.confident_em is None else f"{result.confident_em:.1f}"
    print(
        f"| {name} | {result.score:.1f} | {baseline.score:.1f} | {result.confident_percentage:.1f} "
        f"| {confident_em} | {seconds:.0f} |",
        flush=True,
    )
    is_calibrated = result.confident_em is None or result.confident_em >= MIN_CONFIDENT_EM
    return result.score >= baseline.score and is_calibrated


def benchmark_alfred(data: Path, splits: Path, seed: int) -> None:
    """Print the scores of the model that `segment` trains and of the bundled model."""
    segmenter = Segmenter(corpus := read_corpus(data, splits))
    aligners = {"trained": segmenter.fit(Settings(seed=seed)).aligner, "bundled": Aligner.pretrained()}
    for name, aligner in aligners.items():
        for split in ("valid_seen", "valid_unseen"):
            episodes = corpus.episodes[split]
            scores = score_split(episodes, segmenter.align(aligner, episodes), corpus)
            bands = [band for band in scores["confidence_bands"] if band["low"] >= MIN_CONFIDENCE]
            confident_em = fmean(
                [band["step_accuracy"] for band in bands], [band["subtasks"] for band in bands]
            )
            print(
                f"ALFRED {split}, {name}: EM {scores['em']:.2f}, cue accuracy {scores['cue_accuracy']:.2f}, "
                f"EM of confident spans {confident_em:.1f}"
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="*", type=Path)
    parser.add_argument("--alfred", nargs=2, type=Path, metavar=("DATA", "SPLITS"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(
        "| Corpus | Score | Even split | Confident spans | EM of those | CPU seconds |\n" + "|---" * 6 + "|"
    )
    outcomes = [benchmark_corpus(*corpus, arguments.seed) for corpus in iterate_corpora(arguments.corpora)]
    if arguments.alfred:
        data, splits = arguments.alfred
        benchmark_alfred(data, splits, arguments.seed)
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
