"""Recompute an agent's attention weights and progress monitors for the episodes of a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from boltons.iterutils import bucketize
from numpy.typing import ArrayLike

from a2lctc import split_instruction
from alfred_ext.agents.examples import ExampleBuilder, encode_instruction, select_annotation
from alfred_ext.agents.provenance import Provenance, fingerprint_examples, hash_scored_episodes
from alfred_ext.agents.trained_runs import hash_weights
from alfred_ext.core.errors import UserError
from alfred_ext.core.provenance import check_fingerprint, hash_json
from alfred_ext.core.run_directory import UNNAMED_INPUTS, read_fingerprint, read_settings
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.trajectory import Episode
from alfred_ext.perception.feature_extraction import require_features
from alfred_ext.report.scored_run import ScoredEpisode
from alfred_ext.rollout.jobs import interleave_episodes
from alfred_ext.training.evaluation import CHECKPOINTS
from seq2seq.checkpoint import load_checkpoint
from seq2seq.errors import AgentError
from seq2seq.models.base import AgentModel
from seq2seq.policy import Policy, PolicyOutput
from seq2seq.records import Example

_EPISODES_PER_SPLIT = 14
"""Two per task type. An episode's attention adds about 10 kB to the page."""


def add_attention(
    evaluation_directory: Path,
    corpus: Corpus,
    feature_store: Path | None,
    episodes_by_split: dict[str, list[Episode]],
    page_episodes: Sequence[ScoredEpisode],
    episode_ids: Sequence[str],
) -> list[str]:
    """Add attention to the outcomes of `episode_ids` and of a sample of `page_episodes`. Return warnings.

    `evaluation_directory` is the `evaluate` run that scored `episodes_by_split`.
    """
    evaluation = read_settings(evaluation_directory)
    selected_episodes, run_directory = (
        _sample_page_episodes(page_episodes, episode_ids),
        Path(evaluation["run"]),
    )
    checkpoint_file = CHECKPOINTS[evaluation.get("checkpoint", "best")]
    room_geometry = evaluation.get("room_geometry")
    try:
        weights_hash = hash_weights(run_directory, checkpoint_file)
        header, agent, _ = load_checkpoint(run_directory / checkpoint_file)
        features = (
            require_features(corpus, feature_store) if Provenance.from_header(header).extractor else None
        )
        fingerprint = fingerprint_examples(episodes_by_split, header.model, features, room_geometry) | {
            "weights": weights_hash,
            # Runs stored by version 0.5.0 have only this combined hash.
            UNNAMED_INPUTS: hash_json([weights_hash, hash_scored_episodes(episodes_by_split)]),
        }
        hint = f"The agent in {run_directory} or its data has changed since these scores"
        check_fingerprint(evaluation_directory, read_fingerprint(evaluation_directory), fingerprint, hint)
    except (UserError, AgentError) as error:
        return [f"Attention and monitors are left out: {error}"]
    builder = ExampleBuilder(header.vocabulary, header.model, features, room_geometry)
    for episodes in episodes_by_split.values():  # Load full splits to reuse the cache of `evaluate`.
        builder.preload_episodes(episodes)
    for scored_episode in selected_episodes:
        scored_episode.outcome.update(
            _compute_attention(
                agent, scored_episode.episode, builder.build_scoring_example(scored_episode.episode)
            )
        )
    return []


def _sample_page_episodes(
    episodes: Sequence[ScoredEpisode], episode_ids: Sequence[str]
) -> list[ScoredEpisode]:
    """Return a sample of each split, plus `episode_ids`, which may have a `split/` prefix."""
    aliases = [
        {scored_episode.episode.id, f"{scored_episode.split}/{scored_episode.episode.id}"}
        for scored_episode in episodes
    ]
    if unknown_ids := set(episode_ids).difference(*aliases):
        raise UserError(
            f"--episode {min(unknown_ids)} is not in the run, expected an id such as {episodes[0].episode.id}"
        )
    selected_ids = set(episode_ids) | {
        f"{split}/{episode.id}"
        for split, group in bucketize(episodes, "split").items()
        for episode in interleave_episodes([scored_episode.episode for scored_episode in group])[
            :_EPISODES_PER_SPLIT
        ]
    }
    return [
        scored_episode
        for scored_episode, names in zip(episodes, aliases, strict=True)
        if names & selected_ids
    ]


def _compute_attention(agent: AgentModel, episode: Episode, example: Example) -> dict[str, Any]:
    """Run `agent` on the expert's actions. Attention is in thousandths, and monitors are in percent."""
    annotation = select_annotation(agent.settings, episode.annotation)
    phrases = split_instruction(annotation.steps)
    instruction = encode_instruction(agent.vocabulary, annotation, phrases)
    arrays = {name: value() if callable(value) else value for name, value in example.observations.items()}
    policy = Policy(agent)
    policy.start(0, instruction)
    outputs: list[PolicyOutput] = []
    for step, previous_action in enumerate([None, *episode.trajectory.actions]):
        outputs += policy.act([0], [previous_action], [{name: array[step] for name, array in arrays.items()}])
    return {
        "tokens": [agent.vocabulary.words[token] for token in instruction.tokens],
        "tokenPhraseIndices": instruction.token_phrases.tolist(),
        "phrases": [*(phrase.text for phrase in phrases), "(end of instruction)"],
        "currentPhraseIndices": [output.phrase for output in outputs],
        "attention": _quantize_fractions([output.attention for output in outputs], 1000),
        "monitors": {
            label: _quantize_fractions([output.progress[name] for output in outputs], 100)
            for label, name in (("sub-task", "segments"), ("time", "time"))
            if name in outputs[0].progress
        },
    }


def _quantize_fractions(fractions: ArrayLike, scale: int) -> list[Any]:
    return np.rint(scale * np.nan_to_num(np.asarray(fractions))).astype(int).tolist()
