"""Agreement between the replica's instance images and the masks that Unity recorded."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from alfred_ext.core.errors import UserError
from alfred_ext.data.trajectory import Trajectory
from alfred_ext.worlds.grid import iterate_poses
from alfred_ext.worlds.replica.controller import Replica
from alfred_ext.worlds.sensors import select_object
from alfred_ext.worlds.simulation import Simulation, decode_recorded_mask


class MaskAgreement(NamedTuple):
    object_id: str
    is_selected: bool
    """Whether the official selection returns the mask's object, or any slice of the same object."""
    iou: float
    is_movable: bool


class AgreementSummary(NamedTuple):
    mask_count: int
    selection_percent: float
    furniture_iou: float
    movable_iou: float


def compare_masks(world: Replica, trajectory: Trajectory) -> Iterator[MaskAgreement]:
    """Yield a comparison per recorded mask. The camera follows the demonstration even if a move fails."""
    details = trajectory.read_details()
    simulation, actions = Simulation(world, details.scene), details.plan.low_actions if details.plan else []
    for action, pose in zip(
        actions, iterate_poses(details.scene.init_action, trajectory.actions), strict=False
    ):
        if (mask := decode_recorded_mask(action)) is None:
            continue
        world.pose, world.horizon = pose
        object_id = action.api_action.get("receptacleObjectId") or action.api_action["objectId"]
        target, event = world.find_object(object_id), world.step({"action": "Pass"})
        rendered_mask = event.render_instances()[0] == (world.get_instance_index(target) if target else -1)
        yield MaskAgreement(
            object_id,
            (select_object(event, mask) or "").partition("Sliced_")[0] == object_id.partition("Sliced_")[0],
            float((rendered_mask & mask).sum() / max((rendered_mask | mask).sum(), 1)),
            target.is_item if target else "Sliced" in object_id,
        )
        simulation.replay(action.api_action)


def summarize_agreement(world: Replica, trajectories: Sequence[Trajectory]) -> AgreementSummary:
    masks = [mask for trajectory in trajectories for mask in compare_masks(world, trajectory)]
    if not masks:
        raise UserError(f"the {len(trajectories)} demonstrations have no masks to compare the rooms with")
    return AgreementSummary(
        len(masks),
        100 * fmean(mask.is_selected for mask in masks),
        fmean([mask.iou for mask in masks if not mask.is_movable] or [math.nan]),
        fmean([mask.iou for mask in masks if mask.is_movable] or [math.nan]),
    )
