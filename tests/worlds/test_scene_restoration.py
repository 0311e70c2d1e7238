"""Scene restoration against a mock of the failures that Unity reports and the replica does not."""

from types import SimpleNamespace

import pytest

from alfred_ext.data.schema import Scene
from alfred_ext.worlds.contract import EpisodeError
from alfred_ext.worlds.simulation import Simulation

SCENE = Scene(
    "FloorPlan204", 204, {"action": "TeleportFull"}, [], [{"objectType": "DeskLamp", "isOn": False}], True
)


class FailingWorld:
    """Reports a failure for `failing_action`, and never changes its objects."""

    def __init__(self, failing_action, is_restored):
        self.failing_action = failing_action
        self.objects = [
            {"objectType": "DeskLamp", "isToggled": not is_restored},
            {"objectType": "Mug", "isToggled": False, "dirtyable": True, "isDirty": is_restored},
        ]

    def reset(self, scene_name):
        return self.step({"action": "Reset"})

    def step(self, action):
        status = {"lastActionSuccess": action["action"] != self.failing_action, "errorMessage": "rejected"}
        return SimpleNamespace(metadata=status | {"objects": self.objects, "lastAction": action["action"]})


@pytest.mark.parametrize("action", ["SetObjectToggles", "SetStateOfAllObjects"])
def test_failed_restoration_action_raises_only_if_the_state_differs(action):
    assert Simulation(FailingWorld(action, is_restored=True), SCENE).metadata["lastAction"] == "TeleportFull"
    with pytest.raises(EpisodeError, match=f"FloorPlan204 could not be restored: {action} failed: rejected"):
        Simulation(FailingWorld(action, is_restored=False), SCENE)
