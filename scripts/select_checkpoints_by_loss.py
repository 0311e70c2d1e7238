"""Print each run's accuracy at the epoch with the lowest valid_seen loss, which the official trainer keeps.

Usage: select_checkpoints_by_loss.py RUN [RUN ...]

The loss is the one in TensorBoard, which covers at most 256 episodes.
"""

import sys
from collections import Counter

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from alfred_ext.data.layout import VALIDATION_SPLITS
from seq2seq.evaluation import METRIC


def print_selected_scores(run_directory: str) -> None:
    events, losses = EventAccumulator(run_directory).Reload(), Counter[int]()
    for tag in events.Tags()["scalars"]:
        if tag.startswith("valid_seen/loss/"):
            losses.update({event.step: event.value for event in events.Scalars(tag)})
    step = min(losses, key=losses.__getitem__)
    scores = [
        f"{split} {event.value:.1f}"
        for split in VALIDATION_SPLITS
        if f"{split}/{METRIC}" in events.Tags()["scalars"]
        for event in events.Scalars(f"{split}/{METRIC}")
        if event.step == step
    ]
    print(
        f"{run_directory}: validation {sorted(losses).index(step) + 1} of {len(losses)}, {', '.join(scores)}"
    )


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print_selected_scores(argument)
