"""Run `alfred-ext compare` with the official trainer's treatment of padded tokens.

Usage: compare_with_official_padding.py BATCH_SIZE COMPARE_FLAGS ...

The official trainer draws batches without regard to length, and attends to the zero vectors that pad the
shorter instructions. Its batch norm over padded frames is not emulated. Only the offline accuracy is
computed. The results go to runs/official-padding, since no fingerprint records the changed treatment.
"""

import sys
from collections.abc import Sequence
from unittest.mock import patch

import numpy as np
import torch
from boltons.iterutils import chunked
from torch import Tensor, nn

from alfred_ext.cli.main import main
from seq2seq.encoders import LanguageEncoder


def attend_to_padding(module: nn.Module, _: object, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    if not isinstance(module, LanguageEncoder):
        return None
    memory, bias, _ = outputs
    memory = memory * bias.isfinite().unsqueeze(2)
    return memory, torch.zeros_like(bias), (module.pool(memory).softmax(1) * memory).sum(1)


def sample_unsorted_batches(
    examples: Sequence[object], size: int, rng: np.random.Generator
) -> list[list[int]]:
    return chunked(rng.permutation(len(examples)).tolist(), size)


def run_comparison(batch_size: str, *flags: str) -> int:
    if any(flag.startswith(("--out", "--world", "--player")) for flag in flags):
        sys.exit("expected no --out, --world or --player")

    def split_unsorted(examples: Sequence[object], _: int) -> list[list[object]]:
        batches = sample_unsorted_batches(examples, int(batch_size), np.random.default_rng(0))
        return [[examples[index] for index in batch] for batch in batches]

    nn.modules.module.register_module_forward_hook(attend_to_padding)
    with (
        patch("seq2seq.trainer.sample_batches", sample_unsorted_batches),
        patch("seq2seq.evaluation.split_batch", split_unsorted),
    ):
        return main(["compare", *flags, "--batch-size", batch_size, "--out", "runs/official-padding"])


if __name__ == "__main__":
    sys.exit(run_comparison(*sys.argv[1:]))
