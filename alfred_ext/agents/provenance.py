"""The record of a checkpoint's training data, and the checks against it."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct, field

from alfred_ext.agents.registry import GOAL_ONLY_CAVEAT, create_agent
from alfred_ext.core.errors import UserError
from alfred_ext.core.provenance import Fingerprint, hash_json
from alfred_ext.data.annotations import SetProvenance
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.trajectory import Episode, fingerprint_episodes, hash_episodes
from alfred_ext.perception.extractor import Extractor, matches_channel_means
from alfred_ext.perception.feature_sources import FeatureSource, get_frame_world, list_used_trajectories
from alfred_ext.perception.feature_store import get_store_key
from alfred_ext.worlds.settings import (
    REPLICA,
    SANDBOX,
    RoomGeometryName,
    get_room_geometry,
    list_geometry_caveats,
)
from seq2seq.checkpoint import Header
from seq2seq.settings import ModelSettings

TRAINING_EPISODES, VALIDATION_EPISODES = "training episodes", "validation episodes"
"""Keys of `Provenance.fingerprint`."""
_WORLD_CAVEATS = {SANDBOX.name: "trained on the sandbox sample", REPLICA.name: "trained in the replica"}


class AlignmentUse(Struct):
    """The alignment of instructions with actions that training used. ALFRED's leaderboard asks for this."""

    gold_subgoals: bool
    segments: str | None = None
    source: SetProvenance | None = None


class ParentRun(Struct):
    """A run whose weights initialized this one, directly or indirectly."""

    run: str
    sha256: str
    world: str | None
    alignment: AlignmentUse | None


class Provenance(Struct, kw_only=True):
    fingerprint: Fingerprint = {}
    """Hashes of the training and validation data. Empty for an imported agent."""
    world: str | None = None
    """The world that rendered the training data. None for ALFRED's own frames."""
    extractor: Extractor | None
    first_views: dict[str, list[float]] = {}
    """Maps a few store keys to the channel means of the first frame, which identify the features."""
    alignment: AlignmentUse | None
    version: str
    parent_runs: list[ParentRun] = field(default_factory=list, name="earlier")
    """Oldest first."""

    @classmethod
    def from_header(cls, header: Header) -> "Provenance":
        try:
            return msgspec.convert(_migrate_provenance(header.provenance), cls)
        except msgspec.ValidationError as error:
            raise UserError(f"the checkpoint was not written by `alfred-ext train`: {error}") from error

    @property
    def room_geometry(self) -> RoomGeometryName | None:
        return get_room_geometry(self.world)

    def get_full_fingerprint(self) -> Fingerprint:
        """Return every recorded input that `--resume` requires to be unchanged."""
        geometry = {"--room-geometry": self.room_geometry} if self.room_geometry else {}
        return geometry | {"world": self.world, "sub-task annotations": self.alignment} | self.fingerprint

    def list_caveats(self, header: Header, scored_in: str | None = None) -> list[str]:
        """Return the caveats of this agent's scores, except those that the world `scored_in` reports."""
        worlds = set(
            map(_strip_geometry, [self.world, *(parent_run.world for parent_run in self.parent_runs)])
        )
        worlds.discard(_strip_geometry(scored_in))
        return [
            *(caveat for world, caveat in _WORLD_CAVEATS.items() if world in worlds),
            *list_geometry_caveats(self.world, scored_in),
            *create_agent(header.model).caveats,
            *[GOAL_ONLY_CAVEAT] * header.model.goal_only,
            *(
                f"trained with --{name.replace('_', '-')} {value:g}"
                for name, value in header.removed_settings.items()
            ),
        ]

    def describe_alignment(self) -> dict[str, Any] | None:
        """Return the latest alignment used, with `gold_subgoals` set if any parent run used them."""
        alignment_uses = list(
            filter(None, [*(parent_run.alignment for parent_run in self.parent_runs), self.alignment])
        )
        if not alignment_uses:
            return None
        return msgspec.to_builtins(alignment_uses[-1]) | {
            "gold_subgoals": any(alignment_use.gold_subgoals for alignment_use in alignment_uses)
        }

    def check_extractor(self, actual: Extractor, source: str) -> None:
        """Raise if `actual` cannot be the extractor of the training data. The error names `source`."""
        if (expected := self.extractor) is None or expected.presumed.matches(actual.presumed):
            return
        # Unnamed files may come from any network of their shape. Only `first_views` identifies it.
        is_unknown = any(extractor.is_unnamed and not extractor.is_resnet for extractor in (expected, actual))
        if not (is_unknown and expected.shape == actual.shape):
            raise UserError(
                f"{source}: got {actual.describe_against(expected)}, but the agent was trained on {expected}"
            )

    def check_features(self, corpus: Corpus, features: FeatureSource) -> None:
        """Raise unless `features` match the training features, by extractor and by `first_views`."""
        source, expected, actual = f"the features of {corpus.root}", self.extractor, features.extractor
        trajectories = [
            trajectory
            for trajectory in list_used_trajectories(corpus)
            if get_store_key(trajectory) in self.first_views and not features.has_replay_failed(trajectory)
        ]
        is_unnamed = (
            expected and expected.shape == actual.shape and (expected.is_unnamed or actual.is_unnamed)
        )
        if not (trajectories and is_unnamed):
            self.check_extractor(actual, source)
        if get_room_geometry(get_frame_world(corpus, features)) != self.room_geometry:
            return
        for trajectory in trajectories:
            if not matches_channel_means(
                features.get_loader(trajectory)()[0], self.first_views[get_store_key(trajectory)]
            ):
                raise UserError(
                    f"{source}: got {actual}, but the agent was trained on other features of "
                    f"{trajectory.directory}"
                )


def _migrate_provenance(stored_provenance: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1's `on_sample`, and the separate episode hashes of formats 1 to 3."""
    hashes = {
        TRAINING_EPISODES: stored_provenance.get("episodes"),
        VALIDATION_EPISODES: stored_provenance.get("validation"),
    }
    fingerprint = {name: value for name, value in hashes.items() if value} | stored_provenance.get(
        "fingerprint", {}
    )
    return (
        stored_provenance
        | {"fingerprint": fingerprint}
        | ({"world": SANDBOX.name} if stored_provenance.get("on_sample") else {})
    )


def _strip_geometry(world: str | None) -> str | None:
    return REPLICA.name if get_room_geometry(world) else world


def fingerprint_examples(
    splits: Mapping[str, Sequence[Episode]],
    model: ModelSettings,
    features: FeatureSource | None,
    room_geometry: RoomGeometryName | None,
) -> Fingerprint:
    """Fingerprint the episodes and the agent's observations. `room_geometry` defaults to `box`."""
    trajectories = {
        episode.trajectory.path: episode.trajectory for split in splits.values() for episode in split
    }
    agent = create_agent(model, features, room_geometry)
    return fingerprint_episodes(splits) | agent.fingerprint_observations(list(trajectories.values()))


def hash_scored_episodes(splits: dict[str, list[Episode]]) -> str:
    """Hash the episodes and their subgoals, which is all that an offline score reads from them."""
    return hash_json(
        {
            name: (hash_episodes(split), [episode.subgoals for episode in split])
            for name, split in splits.items()
        }
    )
