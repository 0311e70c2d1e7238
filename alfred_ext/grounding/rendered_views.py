"""Views of picked-up objects, rendered by replaying a demonstration among the imported meshes."""

from collections.abc import Collection
from typing import cast

from alfred_ext.data.trajectory import Trajectory
from alfred_ext.grounding.images import View
from alfred_ext.worlds.contract import EpisodeError
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.event import ReplicaEvent
from alfred_ext.worlds.simulation import Simulation


def render_pickup_views(world: Replica, trajectory: Trajectory, indices: Collection[int]) -> dict[int, View]:
    """Return the view before each pickup in `indices`, unless its object is not visible in the replica.

    The mask is the replica's, because an item that was put down is not exactly where Unity placed it.
    """
    details = trajectory.read_details()
    assert details.plan
    try:
        simulation, views = Simulation(world, details.scene), {}
    except EpisodeError:
        return {}
    for index, action in enumerate(details.plan.low_actions[: max(indices) + 1]):
        if index in indices and (target := world.find_object(action.api_action["objectId"])):
            event = cast(ReplicaEvent, simulation.event)
            if (mask := event.instance_image == world.get_instance_index(target)).any():
                views[index] = View(mask, event.frame)
        simulation.replay(action.api_action)
    return views
