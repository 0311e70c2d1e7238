"""Trajectories, episodes and their fingerprints. Only this module corrects irregular ALFRED plans."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_json, wrap_read_errors
from alfred_ext.core.provenance import Fingerprint, hash_json
from alfred_ext.data.actions import ACTIONS
from alfred_ext.data.classes import parse_object_type
from alfred_ext.data.schema import (
    ActionTarget,
    Annotation,
    OutlinePlan,
    SceneOutline,
    TrajectoryDetails,
    TrajectoryOutline,
    validate_details,
)

FILE_NAME = "traj_data.json"
PREPROCESSED_DIRECTORY = "pp"
"""The subdirectory of a trial that contains `ann_N.json`, a copy of the trajectory for each annotation."""
TRAJECTORY_DESCRIPTION = "an ALFRED trajectory"


class Subgoal(Struct, frozen=True, gc=False):
    """A gold subgoal, such as GotoLocation, and its half-open range of actions."""

    type: str
    start: int
    end: int


class Trajectory(Struct, frozen=True):
    path: Path
    task_id: str
    task_type: str
    annotations: tuple[Annotation, ...]
    actions: tuple[str, ...]
    """Empty in the test splits. No stop action is stored."""
    objects: tuple[str, ...]
    """For each action, the type of the object under its mask; empty for navigation."""
    planned_subgoals: tuple[Subgoal, ...]
    """The subgoals that have actions. Empty if the plan's `high_idx` values are not consecutive."""
    stored_subtasks: bytes
    """The JSON under the `subtasks` key, undecoded; see `alfred_ext.data.annotations`."""
    from_template: bool = False
    """Whether the only annotation is the generated `template`, because `turk_annotations` is empty."""

    @property
    def directory(self) -> Path:
        """The trial's directory, which contains its frames and features."""
        return self.path.parents[1] if self.path.parent.name == PREPROCESSED_DIRECTORY else self.path.parent

    def read_details(self) -> TrajectoryDetails:
        """Read the file again for its scene, masks, planner actions and frame names."""
        details = read_json(self.path, TrajectoryDetails, TRAJECTORY_DESCRIPTION)
        validate_details(details, self.path)
        return details

    def fingerprint(self) -> str:
        """Hash the instructions and the actions."""
        return hash_json(([annotation.steps for annotation in self.annotations], self.actions))


class Episode(Struct, frozen=True):
    """One annotation of one trajectory: an entry of the split file."""

    trajectory: Trajectory
    repeat_idx: int
    override: Annotation | None = None
    """The split entry's text, which replaces the trajectory's annotation."""

    @property
    def id(self) -> str:
        """`task_id/repeat_idx`, followed by a hash of `override` if there is one."""
        suffix = f"-{hash_json(self.override)[:8]}" if self.override else ""
        return f"{self.trajectory.task_id}/{self.repeat_idx}{suffix}"

    @property
    def annotation(self) -> Annotation:
        return self.override or self.trajectory.annotations[self.repeat_idx]

    @property
    def overrides_steps(self) -> bool:
        """Whether `override` changes the steps, which invalidates the stored sub-tasks."""
        return self.annotation.steps != self.trajectory.annotations[self.repeat_idx].steps

    @property
    def subgoals(self) -> tuple[Subgoal, ...]:
        """One gold subgoal for each step that the trajectory stores; empty if the two cannot be paired.

        Seven plans end with two slices under one instruction, which become one subgoal.
        """
        planned_subgoals = self.trajectory.planned_subgoals
        step_count = len(self.trajectory.annotations[self.repeat_idx].steps)
        if (
            len(planned_subgoals) == step_count + 1
            and [subgoal.type for subgoal in planned_subgoals[-2:]] == ["SliceObject"] * 2
        ):
            return (
                *planned_subgoals[:-2],
                msgspec.structs.replace(planned_subgoals[-2], end=planned_subgoals[-1].end),
            )
        return planned_subgoals if len(planned_subgoals) == step_count else ()

    @property
    def has_subgoal_per_step(self) -> bool:
        """Whether `subgoals` pairs with the steps of `annotation`, which alignment scoring requires."""
        return len(self.subgoals) == len(self.annotation.steps) > 0


def format_frame_name(index: int) -> str:
    return f"{index:09d}.png"


def read_trajectory(path: Path) -> Trajectory:
    outline = read_json(path, TrajectoryOutline, TRAJECTORY_DESCRIPTION)
    plan = outline.plan or OutlinePlan([])
    actions = tuple(intern(low_action.discrete_action.action) for low_action in plan.low_actions)
    if unknown_actions := set(actions).difference(ACTIONS):
        raise UserError(
            f"{path}: plan.low_actions has {min(unknown_actions)!r}, expected one of {', '.join(ACTIONS)}"
        )
    turk_annotations = outline.turk_annotations.anns if outline.turk_annotations else ()
    annotations = turk_annotations or _parse_template(outline, path)
    return Trajectory(
        path=path,
        task_id=outline.task_id,
        task_type=outline.task_type,
        annotations=annotations,
        actions=actions,
        objects=tuple(_get_target_type(low_action.api_action) for low_action in plan.low_actions),
        planned_subgoals=_parse_subgoals(plan),
        stored_subtasks=bytes(outline.subtasks),
        from_template=bool(annotations) and not turk_annotations,
    )


def read_scene_number(path: Path) -> int:
    return read_json(path, SceneOutline, TRAJECTORY_DESCRIPTION).scene.scene_num


def _parse_template(outline: TrajectoryOutline, path: Path) -> tuple[Annotation, ...]:
    with wrap_read_errors(path, f"{TRAJECTORY_DESCRIPTION} with instructions under `template`"):
        template = msgspec.json.decode(outline.template or b"null", type=Annotation | None)
    steps = list(template.steps) if template else []
    while steps and not steps[-1].strip():  # The step of the final NoOp.
        steps.pop()
    return (Annotation(template.goal, tuple(steps)),) if template and steps else ()


def _get_target_type(target: ActionTarget) -> str:
    object_id = target.receptacle_object_id or target.object_id
    return object_id and parse_object_type(object_id)


def _parse_subgoals(plan: OutlinePlan) -> tuple[Subgoal, ...]:
    # Derived from the actions, since a sixth of the plans lack the final NoOp.
    subgoals: list[Subgoal] = []
    start = 0
    for index, (high_idx, group) in enumerate(
        groupby(low_action.high_idx for low_action in plan.low_actions)
    ):
        if high_idx != index or index >= len(plan.high_pddl):
            return ()
        end = start + len(list(group))
        subgoals.append(Subgoal(intern(plan.high_pddl[index].discrete_action.action), start, end))
        start = end
    return tuple(subgoals)


class _HashedSections(Struct):
    scene: Any = None
    plan: Any = None
    pddl_params: Any = None


class TrajectoryHashes(NamedTuple):
    scene: str
    plan: str
    goal: str


def hash_trajectory(trajectory: Trajectory) -> TrajectoryHashes:
    """Hash the inputs of simulation and scoring, ignoring formatting, key order and sub-tasks."""
    sections = read_json(trajectory.path, _HashedSections, TRAJECTORY_DESCRIPTION)
    scene, plan, targets = (
        hashlib.sha256(msgspec.json.encode(section, order="sorted")).hexdigest()[:16]
        for section in (sections.scene, sections.plan, sections.pddl_params)
    )
    return TrajectoryHashes(scene, plan, hash_json([trajectory.task_type, targets]))


def hash_episodes(episodes: Sequence[Episode]) -> str:
    """Hash the text and the actions of `episodes`, in order."""
    return hash_json([(episode.annotation, episode.trajectory.actions) for episode in episodes])


def fingerprint_episodes(splits: Mapping[str, Sequence[Episode]]) -> Fingerprint:
    """Fingerprint the episodes of each split, in order, including any text override."""
    episodes = [episode for split in splits.values() for episode in split]
    trajectories = {episode.trajectory.path: episode.trajectory for episode in episodes}
    hashes = list(map(hash_trajectory, trajectories.values()))
    return {
        "episodes": hash_json({name: [episode.id for episode in split] for name, split in splits.items()}),
        "instructions": hash_json([episode.annotation for episode in episodes]),
        "scenes": hash_json([trajectory.scene for trajectory in hashes]),
        "demonstrations": hash_json([trajectory.plan for trajectory in hashes]),
        "goals": hash_json([trajectory.goal for trajectory in hashes]),
    }
