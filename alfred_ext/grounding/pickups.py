"""Read described objects from ALFRED's pickups: the aligned phrase is a description, and the mask a view."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, groupby

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alfred_ext.core.console import log_message, show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.data.annotations import read_subtasks
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.masks import decode_mask
from alfred_ext.data.revisions import select_set_name
from alfred_ext.data.trajectory import Trajectory, read_scene_number
from alfred_ext.grounding.images import View
from alfred_ext.grounding.objects import DescribedObject
from alfred_ext.grounding.percepts import COLOUR, FEATURES, SILHOUETTE, SMALL_SHADING, Perceiver, select_views
from alfred_ext.grounding.rendered_views import render_pickup_views
from alfred_ext.perception.feature_sources import open_features
from alfred_ext.perception.frames import has_frames, list_frame_files, read_frame
from alfred_ext.sample.dataset import render_missing_frames
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.settings import MESH_REPLICA, has_imported_scenes

_MAX_VIEWS_PER_OBJECT = 16
_PICKUP_ACTION = "PickupObject"


@dataclass(frozen=True, eq=False)
class _Pickup:
    object_name: str
    trajectory: Trajectory
    action_index: int
    encoded_mask: NDArray[np.int32]


def _has_mesh_rooms(corpus: Corpus) -> bool:
    rooms = Replica("mesh").geometry.rooms
    return all(read_scene_number(trajectory.path) in rooms for trajectory in corpus.list_trajectories())


class PickupReader:
    """Groups pickups into one object per floor plan and object type. Training never reads the type."""

    def __init__(self, corpus: Corpus, image_perceiver: Perceiver | None = None) -> None:
        """`image_perceiver` applies to frames, which the replica renders if the data has no visual input."""
        self._corpus, self.caveats = corpus, list(corpus.caveats)
        image_perceiver = image_perceiver or Perceiver.for_images(None, SMALL_SHADING)
        render_missing_frames(corpus)
        frame_flags = [has_frames(trajectory) for trajectory in corpus.list_trajectories()]
        if any(frame_flags) and not all(frame_flags):
            log_message(f"{frame_flags.count(False):,} trajectories have no frames, so no frames are used.")
        self._features = None if all(frame_flags) else open_features(corpus)
        if self._features and (
            not self._features.extractor.is_resnet or self._features.extractor.reduced_size
        ):
            log_message(
                f"Ignoring the features: their extractor is {self._features.extractor}, "
                "expected ResNet-18 at full size."
            )
            self._features = None
        self._world = None
        can_render = COLOUR in image_perceiver.blocks and not corpus.is_sample and has_imported_scenes()
        if all(frame_flags):
            self.perceiver, description = image_perceiver, "the mask shape and the masked pixels"
        elif self._features:
            self.perceiver = Perceiver([SILHOUETTE, FEATURES])
            description = "the mask shape and the masked features"
        elif can_render and _has_mesh_rooms(corpus):
            self.perceiver, description = image_perceiver, "crops that the replica renders"
            self._world = Replica("mesh")
            self.caveats += MESH_REPLICA.caveats
        else:
            self.perceiver = Perceiver([SILHOUETTE])
            description = "the mask shape only, because the data has neither frames nor features"
        log_message(f"Pickups are represented by {description}.")

    def described(self, split: str, segments: str | None = None, seed: int = 0) -> list[DescribedObject]:
        """Return training objects, with phrases from the annotation set `segments` and distinct masks."""
        episodes = self._corpus.require_episodes(split)
        segments, phrases = select_set_name(self._corpus.list_trajectories(), segments), defaultdict(list)
        alignments, _ = read_subtasks(episodes, segments, self._corpus.root)
        for episode, subtasks in zip(episodes, alignments, strict=True):
            for subtask in subtasks:
                for index in range(subtask.start, subtask.end):
                    if episode.trajectory.actions[index] == _PICKUP_ACTION:
                        phrases[episode.trajectory.path, index].append(subtask.text)
        sampled_pickups, descriptions, generator = {}, {}, random.Random(seed)
        for name, pickups in self._read_pickups(split).items():
            distinct_pickups = list({pickup.encoded_mask.tobytes(): pickup for pickup in pickups}.values())
            sampled_pickups[name] = generator.sample(
                distinct_pickups, min(len(distinct_pickups), _MAX_VIEWS_PER_OBJECT)
            )
            descriptions[name] = tuple(
                text for pickup in pickups for text in phrases[pickup.trajectory.path, pickup.action_index]
            )
        return self._build_objects(sampled_pickups, descriptions)

    def read_test_objects(self, split: str) -> list[DescribedObject]:
        """Return objects with one view per pickup and no descriptions."""
        return self._build_objects(self._read_pickups(split), {})

    def _read_pickups(self, split: str) -> dict[str, list[_Pickup]]:
        trajectories = {
            episode.trajectory.path: episode.trajectory for episode in self._corpus.require_episodes(split)
        }
        pickups_by_name = defaultdict(list)
        with show_progress(f"Reading the masks of {split}", len(trajectories)) as advance:
            for trajectory in trajectories.values():
                details = trajectory.read_details()
                for index, action in enumerate(details.plan.low_actions if details.plan else []):
                    mask = action.discrete_action.args.mask
                    if action.discrete_action.action == _PICKUP_ACTION and mask and decode_mask(mask).any():
                        name = f"{details.scene.floor_plan}/{trajectory.objects[index]}"
                        pickups_by_name[name].append(
                            _Pickup(name, trajectory, index, np.array(mask, np.int32))
                        )
                advance(1)
        if not pickups_by_name:
            raise UserError(f"{self._corpus.root / split}: no {_PICKUP_ACTION} action has a mask")
        return dict(sorted(pickups_by_name.items()))

    def _build_objects(
        self, pickups_by_name: dict[str, list[_Pickup]], descriptions: dict[str, tuple[str, ...]]
    ) -> list[DescribedObject]:
        pickups = [pickup for group in pickups_by_name.values() for pickup in group]
        # Each room is then loaded once, and each feature file is read once.
        pickups.sort(key=lambda pickup: (pickup.object_name.partition("/")[0], pickup.trajectory.path))
        indices_by_name: defaultdict[str, list[int]] = defaultdict(list)
        thumbnails, view_indices = {}, count()

        def generate_views() -> Iterator[View]:
            with show_progress("Extracting pickup features", len(pickups)) as advance:
                for trajectory, group in groupby(pickups, key=lambda pickup: pickup.trajectory):
                    pickups_by_index = {pickup.action_index: pickup for pickup in group}
                    for index, view in self._read_views(trajectory, pickups_by_index).items():
                        name = pickups_by_index[index].object_name
                        indices_by_name[name].append(next(view_indices))
                        if name not in thumbnails:
                            thumbnails[name] = view.create_thumbnail()
                        yield view
                    advance(len(pickups_by_index))

        percepts = self.perceiver(generate_views())
        if dropped_count := len(pickups) - len(percepts[SILHOUETTE]):
            self.caveats.append(
                f"{dropped_count:,} of {len(pickups):,} pickups left out: the replica does not show them"
            )
        return [
            DescribedObject(
                name,
                descriptions.get(name, ()),
                select_views(percepts, np.array(indices_by_name[name])),
                thumbnails[name],
                classes=(name.rpartition("/")[2],),
            )
            for name in pickups_by_name
            if name in indices_by_name
        ]

    def _read_views(self, trajectory: Trajectory, pickups_by_index: dict[int, _Pickup]) -> dict[int, View]:
        if self._world:
            return render_pickup_views(self._world, trajectory, pickups_by_index)
        feature_maps = self._features.get_loader(trajectory)() if self._features else None
        frame_paths, views = list_frame_files(trajectory) if COLOUR in self.perceiver.blocks else None, {}
        for index, pickup in pickups_by_index.items():
            mask = decode_mask(pickup.encoded_mask)
            pixels = read_frame(frame_paths[index]) if frame_paths else None
            if pixels is not None and pixels.shape[:2] != mask.shape:
                pixels = np.asarray(Image.fromarray(pixels).resize(mask.shape[::-1]))
            views[index] = View(mask, pixels, None if feature_maps is None else feature_maps[index])
        return views
