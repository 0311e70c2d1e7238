"""Choice among a saved aligner, the bundled aligner, a fine-tuned copy of it, and training from scratch."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Literal

import msgspec
from boltons.iterutils import bucketize

import a2lctc
from a2lctc.aligner import PRETRAINED, Aligner
from a2lctc.storage import FILE_NAME
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.data.annotations import SetProvenance
from alfred_ext.data.layout import TRAIN
from alfred_ext.segmenting.segmenter import Segmenter

BundledMode = Literal["unchanged", "fine-tuned"]

BUNDLED_MODEL = Path("alfred")
FINE_TUNED_MODEL = "adapted"
"""The value of `Source.model` after fine-tuning the bundled aligner."""

_MIN_EPISODES_TO_MATCH_BUNDLED = 1000
"""From this many ALFRED episodes, training from scratch scores as well as the bundled aligner."""
_MIN_EPISODES_TO_TRAIN = 100
"""Training from scratch on fewer episodes prints a warning."""
_COMPARISON_SETTINGS = a2lctc.Settings(plus=a2lctc.PlusSettings(min_steps=60))
"""A quarter of the default training, which bounds the time of the comparison with the bundled aligner."""


def resolve_model_directory(model: Path) -> Path:
    return PRETRAINED if model == BUNDLED_MODEL and not (model / FILE_NAME).exists() else model


def load_aligner(model: Path, settings: a2lctc.Settings) -> Aligner:
    """Load `model`. The requested `settings` must be the defaults, since the model has its own."""
    if settings != a2lctc.Settings():
        raise UserError(f"--model {model} has its own method and settings; omit the segmenter options")
    return Aligner.load(resolve_model_directory(model))


def build_model_source(model: Path, aligner: Aligner) -> SetProvenance:
    directory, settings = resolve_model_directory(model), aligner.settings
    # The fingerprint identifies the weights, whichever training version produced them.
    values = {key: value for key, value in settings.get_effective_values().items() if key != "training"}
    return SetProvenance(
        method=settings.method,
        seed=settings.seed,
        settings=values | {"splitter": a2lctc.SPLITTER},
        fitted_on=[TRAIN] if directory == PRETRAINED else [],
        # The model file does not record early stopping, so assume that it was used.
        saw_gold_subgoals=settings.method == "a2lctc",
        fitted_fingerprint=hashlib.sha256((directory / FILE_NAME).read_bytes()).hexdigest()[:16],
        model=str(BUNDLED_MODEL) if directory == PRETRAINED else "saved",
    )


def select_bundled_mode(
    episodes: Sequence[a2lctc.Episode], settings: a2lctc.Settings, categories: Mapping[str, str] | None = None
) -> BundledMode | None:
    """Return how to use the bundled aligner on `episodes`, or None to train from scratch."""
    if len(episodes) >= _MIN_EPISODES_TO_MATCH_BUNDLED or not settings.learns:
        return None
    is_compatible = (
        msgspec.structs.replace(settings, seed=0) == a2lctc.Settings()
        and any(episode.actions for episode in episodes)
        and not Aligner.pretrained().find_start_incompatibility(episodes, settings, categories)
    )
    if mode := _compare_with_bundled(episodes) if is_compatible else None:
        usage = "used. It was trained on English" if mode == "unchanged" else "adapted to their wording"
        log_message(f"Too few episodes to fit on ({len(episodes):,}), so the bundled model is {usage}.")
    elif len(episodes) < _MIN_EPISODES_TO_TRAIN:
        log_message(
            f"{len(episodes):,} episodes are too few for reliable training. Add episodes, or pass --model."
        )
    return mode


def _compare_with_bundled(episodes: Sequence[a2lctc.Episode]) -> BundledMode | None:
    """Return the mode whose model has the best selection score on held-out demonstrations."""
    # Instructions of one demonstration stay together, or training would gain by memorising its actions.
    groups = list(
        bucketize([episode for episode in episodes if episode.actions], attrgetter("actions")).values()
    )
    held_out, training = (list(chain.from_iterable(groups[offset::2])) for offset in (0, 1))
    if not training:
        return "unchanged"
    bundled, settings = Aligner.pretrained(), _COMPARISON_SETTINGS
    unmerged_settings = msgspec.structs.replace(settings, merge_runs=False, kind_penalty=0)
    aligners: dict[BundledMode | None, Aligner] = {
        "unchanged": bundled,
        "fine-tuned": Aligner.fit(training, settings, start=bundled),
        # The bundled aligner never splits a run between phrases, which pure navigation needs.
        None: Aligner.fit(training, unmerged_settings, kinds=bundled.vocabulary.categories),
    }
    scores = {mode: aligner.compute_selection_score(held_out) for mode, aligner in aligners.items()}
    return max(scores, key=scores.__getitem__)


def select_model(
    segmenter: Segmenter, settings: a2lctc.Settings, model: Path | None, fit_episodes: int | None
) -> tuple[Aligner | None, SetProvenance]:
    """Return the aligner for `segment`, or None if one must be trained, and its provenance."""
    episodes = segmenter.select_training_episodes(settings.seed)
    if model is None and fit_episodes is None:
        bundled_mode = select_bundled_mode(list(map(segmenter.strip_labels, episodes)), settings)
        if bundled_mode == "fine-tuned":
            return None, msgspec.structs.replace(segmenter.build_source(settings), model=FINE_TUNED_MODEL)
        if bundled_mode:
            model, settings = PRETRAINED, a2lctc.Settings()
    if model is None:
        return None, segmenter.build_source(settings, fit_episodes)
    aligner = load_aligner(model, settings)
    return aligner, build_model_source(model, aligner)
