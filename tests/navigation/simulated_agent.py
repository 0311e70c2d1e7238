"""A navigator that acts in the small synthetic room of the replica's tests."""

from alfred_ext.data.actions import INTERACTIONS
from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.navigation.camera import VIEW_SIZE
from alfred_ext.navigation.class_properties import CLASS_COUNT
from alfred_ext.navigation.navigator import Navigator
from alfred_ext.worlds.sensors import select_object
from alfred_ext.worlds.simulation import Simulation
from tests.worlds.replica.scenes import create_scene, create_world

APPLE, OTHER_APPLE, FRIDGE_APPLE = ("Apple", 0.1, 0.8, 0.8), ("Apple", -0.3, 0.8, 1.0), ("Apple", 1.2, 1, 0)
KNIFE = ("Knife", -0.1, 0.8, 1)


def get_target(class_name, is_last_handled=False):
    return CLASS_IDS[class_name] + CLASS_COUNT * is_last_handled


class SimulatedAgent:
    def __init__(self, *items, uses_frames=False, perturb=None, **scene_options):
        """`perturb` maps the true classes, depth and frame to those that the navigator receives."""
        self.world, self.navigator = create_world(), Navigator()
        self.simulation = Simulation(self.world, create_scene(*items, **scene_options))
        self.uses_frames, self.perturb = uses_frames, perturb
        self._update_navigator(None)

    def execute_action(self, action, target=0):
        """Return whether the action succeeded in the replica. An interaction uses the navigator's mask."""
        mask = self.navigator.create_mask(target) if action in INTERACTIONS else None
        outcome = self.simulation.act(action, mask)
        self._update_navigator(action, target, int(self.navigator.detected.pixels[target]))
        return outcome.success

    def execute_actions(self, *actions):
        for action in actions:
            assert self.execute_action(action), action

    def get_selected_object(self, target):
        mask = self.navigator.create_mask(target)
        return self.world.find_object(select_object(self.simulation.event, mask))

    def _update_navigator(self, action, target=0, pixel=-1):
        event = self.simulation.event
        images = (*event.render_semantics(VIEW_SIZE), event.frame if self.uses_frames else None)
        if self.perturb:
            images = self.perturb(*(None if image is None else image.copy() for image in images))
        classes, depth, frame = images
        self.navigator.update(classes, depth, action, target, pixel, frame)
