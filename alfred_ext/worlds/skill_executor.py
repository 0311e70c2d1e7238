"""Skills as sequences of AI2-THOR API calls, by EB-ALFRED's rules. They run unchanged in any world."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from alfred_ext.data.classes import parse_object_type
from alfred_ext.worlds.contract import ApiAction, EpisodeError, Metadata
from alfred_ext.worlds.grid import DIRECTIONS, MAX_PITCH, MIN_PITCH
from alfred_ext.worlds.sensors import find_object, get_held_id
from alfred_ext.worlds.simulation import Simulation
from alfred_ext.worlds.skills import (
    CLOSE,
    DROP,
    FIND,
    INSTANCE_VERBS,
    OPEN,
    PICK_UP,
    PUT_DOWN,
    SLICE,
    TURN_OFF,
    TURN_ON,
    TYPES_BY_VERB,
    ObjectNames,
    Skill,
    SkillError,
)

API_ACTIONS = {
    PICK_UP: "PickupObject",
    PUT_DOWN: "PutObject",
    OPEN: "OpenObject",
    CLOSE: "CloseObject",
    TURN_ON: "ToggleObjectOn",
    TURN_OFF: "ToggleObjectOff",
    SLICE: "SliceObject",
}
_PRECONDITIONS = {
    PICK_UP: ("pickupable", "picked up", None, False),
    OPEN: ("openable", "opened", "isOpen", True),
    CLOSE: ("openable", "closed", "isOpen", False),
    TURN_ON: ("toggleable", "turned on", "isToggled", True),
    TURN_OFF: ("toggleable", "turned off", "isToggled", False),
    SLICE: ("sliceable", "sliced", "isSliced", True),
}
"""By verb: the required ability, the past participle, and the state key with its value afterwards."""
_ENCLOSURES = frozenset(TYPES_BY_VERB[OPEN])
_CAMERA_HEIGHT = 0.75
"""Above the agent's position, as the benchmarks assume when they aim the camera."""
_PITCH_SCALE = 0.9
_HORIZON_OFFSETS = (0, -15, 15, -30, 30)
_MAX_VISIBLE_METRES = 2.5
"""The reach of 1.5 m, plus a bound on the radius of an object that can be picked up, opened or toggled."""
_MIN_FRONTAL_COSINE = math.cos(math.radians(20))
_FRIDGE_AIM_HEIGHT = 0.8
"""A fridge's position is on the floor, below its shelves."""
_MAX_POSITIONS = 40
_MAX_RETRIES = 40
_FAILED_PUTS_BEFORE_DROP = 3
_EXACT_SIZE_TYPES = frozenset({"Cabinet", "Drawer", "GarbageCan", "Microwave", "Shelf", "SinkBasin"})
"""Without `exactSize`, which only the replica reads, these accept items that Unity rejects as too large.
Other receptacles need the replica's tolerance to accept the puts of ALFRED's demonstrations."""


class SkillExecutor:
    """Executes skills in one episode's `simulation`. A failed skill raises `SkillError`."""

    def __init__(self, simulation: Simulation, max_put_retries: int = _MAX_RETRIES) -> None:
        """A failed put is retried from up to `max_put_retries` other viewpoints."""
        self.simulation, self._max_put_retries = simulation, max_put_retries
        if not (outcome := simulation.execute({"action": "GetReachablePositions"})).success:
            raise EpisodeError(
                f"{simulation.scene.floor_plan}: GetReachablePositions failed: {outcome.error}"
            )
        self._positions = np.array([_get_vector(point) for point in simulation.metadata["actionReturn"]])
        self.names = ObjectNames(simulation.metadata)
        self.receptacle_id: str | None = None
        """The target of `put down`: that of the last `find`, if only `open` and `put down` have followed."""
        self._found_id: str | None = None
        self._entry_indices: dict[str, int] = {}
        """A cache of indices into the metadata's `objects`, whose order a world may change."""
        self._failed_put_counts: Counter[str] = Counter()

    def execute(self, skill: Skill) -> str:
        """Select the object that `skill` names, apply the verb, and return the feedback."""
        try:
            object_id = self._select_object(skill)
        except SkillError:
            if skill.verb not in (OPEN, PUT_DOWN):
                self.receptacle_id = None
            raise
        return self.apply_verb(skill.verb, object_id)

    def apply_verb(self, verb: str, object_id: str) -> str:
        """Return the feedback. For `put down` and `drop`, `object_id` is the held object."""
        name = self.names.get_name(object_id)
        if verb not in (OPEN, PUT_DOWN):
            self.receptacle_id = None
        if verb == FIND:
            self.receptacle_id = self._found_id = object_id
            self._find_object(object_id)
            return f"Found {name}."
        if verb == PUT_DOWN and self.receptacle_id:
            self._put_down(object_id, self.receptacle_id)
            return f"Put {name} on {self.names.get_name(self.receptacle_id)}."
        if verb in (PUT_DOWN, DROP):
            self._drop_held()
            return f"Dropped {name}" + (", since no receptacle was found first." if verb == PUT_DOWN else ".")
        if reason := self._check_preconditions(verb, self._get_entry(object_id)):
            raise SkillError(reason)
        action: ApiAction = {"action": API_ACTIONS[verb], "objectId": object_id}
        if error := self._interact(action, object_id, _MAX_RETRIES if verb == OPEN else 0):
            raise SkillError(f"{name} could not be {_PRECONDITIONS[verb][1]}: {error}.")
        if verb == SLICE:
            self.names.add_objects(self.simulation.metadata)
        return f"{_PRECONDITIONS[verb][1].capitalize()} {name}."

    def list_admissible_skills(self) -> list[str]:
        """Return the skills of `names.list_skills` whose preconditions hold. Collisions are not tested."""
        metadata, skills = self.simulation.metadata, []
        agent, held_id = _get_vector(metadata["agent"]["position"]), get_held_id(metadata)
        closed_ids = {entry["objectId"] for entry in metadata["objects"] if _is_closed(entry)}
        for entry in metadata["objects"]:
            texts = self.names.skills_by_id.get(entry["objectId"])
            if not texts or entry["isSliced"] or not closed_ids.isdisjoint(entry["parentReceptacles"] or ()):
                continue
            skills.append(texts[FIND])
            if len(texts) > 1:  # The distance test avoids most of a world's slower visibility tests.
                is_near = math.dist(agent[::2], _get_vector(entry["position"])[::2]) < _MAX_VISIBLE_METRES
                if (is_near or entry["objectId"] == held_id) and entry["visible"]:
                    verbs = (verb for verb in texts if verb != FIND)
                    skills += [texts[verb] for verb in verbs if not self._check_preconditions(verb, entry)]
        if held_id:
            can_put = self.receptacle_id and not self._check_receptacle(self.receptacle_id)
            skills += [str(Skill(verb)) for verb in ((PUT_DOWN, DROP) if can_put else (DROP,))]
        return sorted(set(skills))

    def _select_object(self, skill: Skill) -> str:
        if skill.verb in (PUT_DOWN, DROP):
            if (held_id := get_held_id(self.simulation.metadata)) is None:
                raise SkillError("Nothing is held.")
            if skill.object_type and skill.object_type.removesuffix("Sliced") != held_id.partition("|")[0]:
                raise SkillError(f"The held object is {self.names.get_name(held_id)}, not {skill.name}.")
            return held_id
        if not (object_ids := self.names.ids_by_type.get(skill.object_type)):
            raise SkillError(f"This room has no {skill.object_type}.")
        number = 1 if skill.number is None and skill.verb in INSTANCE_VERBS else skill.number
        if number is not None:
            if not 1 <= number <= len(object_ids):
                names = ", ".join(map(self.names.get_name, object_ids))
                raise SkillError(f"This room has no {skill.name}. It has {names}.")
            object_ids = [object_ids[number - 1]]
        # The id of a slice starts with the id of the whole object.
        prefixes = tuple(f"{object_id}|" for object_id in object_ids)
        entries = [
            entry
            for entry in self.simulation.metadata["objects"]
            if f"{entry['objectId']}|".startswith(prefixes)
        ]
        if not entries:
            raise SkillError(f"{skill.name} no longer exists.")
        return min(entries, key=lambda entry: self._rank_candidate(skill.verb, entry))["objectId"]

    def _rank_candidate(self, verb: str, entry: Metadata) -> tuple[bool | float, ...]:
        """Return a sort key: objects in reach first, then the last one found, slices, and the nearest."""
        agent = self.simulation.metadata["agent"]
        return (
            entry["isSliced"],
            verb != FIND and bool(self._check_preconditions(verb, entry)),
            not entry["visible"],
            entry["objectId"] != self._found_id,
            not entry["objectType"].endswith("Sliced"),
            bool(self._find_closed_parent(entry)),
            math.dist(_get_vector(entry["position"]), _get_vector(agent["position"])),
        )

    def _get_entry(self, object_id: str) -> Metadata:
        entries, index = self.simulation.metadata["objects"], self._entry_indices.get(object_id)
        if index is None or index >= len(entries) or entries[index]["objectId"] != object_id:
            self._entry_indices = {entry["objectId"]: index for index, entry in enumerate(entries)}
        if object_id not in self._entry_indices:
            raise SkillError(f"{self.names.get_name(object_id)} no longer exists.")
        return entries[self._entry_indices[object_id]]

    def _find_closed_parent(self, entry: Metadata) -> str | None:
        for parent_id in entry["parentReceptacles"] or ():
            is_enclosure = parent_id.partition("|")[0] in _ENCLOSURES
            if is_enclosure and _is_closed(find_object(self.simulation.metadata, parent_id)):
                return parent_id
        return None

    def _check_preconditions(self, verb: str, entry: Metadata) -> str:
        """Return the reason why `verb` cannot apply to `entry`, or an empty string."""
        ability, participle, state_key, final_state = _PRECONDITIONS[verb]
        name = self.names.get_name(entry["objectId"])
        if not entry[ability]:
            return f"{name} cannot be {participle}."
        if verb == PICK_UP and (held_id := get_held_id(self.simulation.metadata)):
            return f"The hand already holds {self.names.get_name(held_id)}."
        if verb == SLICE and entry["objectId"] == get_held_id(self.simulation.metadata):
            return f"{name} is held. Put it down first."
        if state_key and entry[state_key] == final_state:
            return f"{name} is already {participle}."
        if not entry["visible"]:
            if parent_id := self._find_closed_parent(entry):
                return f"{name} is in {self.names.get_name(parent_id)}, which is closed."
            return f"{name} is not in view within reach. Find it first."
        if entry["objectType"] == "Microwave":
            if verb == OPEN and entry["isToggled"]:
                return f"{name} is running. Turn it off first."
            if verb == TURN_ON and entry["isOpen"]:
                return f"{name} is open. Close it first."
        return ""

    def _check_receptacle(self, receptacle_id: str) -> str:
        """Return the reason why nothing can be put on `receptacle_id`, or an empty string."""
        entry, name = find_object(self.simulation.metadata, receptacle_id), self.names.get_name(receptacle_id)
        if not (entry and entry["receptacle"]) or receptacle_id == get_held_id(self.simulation.metadata):
            return f"{name}, the last object found, is not a receptacle."
        return f"{name} is closed." if _is_closed(entry) else ""

    def _find_object(self, object_id: str) -> None:
        if object_id == get_held_id(self.simulation.metadata):
            return
        entry, name = self._get_entry(object_id), self.names.get_name(object_id)
        if self._find_closed_parent(entry):
            raise SkillError(f"{name} is inside a closed receptacle. Find and open that first.")
        if next(self._visit_viewpoints(object_id), None) is None:
            raise SkillError(f"No reachable position has a view of {name}.")

    def _visit_viewpoints(self, object_id: str) -> Iterator[ApiAction]:
        """Teleport to each pose from which the object is visible, nearest first, and yield the teleport."""
        entry = self._get_entry(object_id)
        target = np.array(_get_vector(entry["position"]))
        offsets = (self._positions - target)[:, ::2]
        order = np.argsort(np.square(offsets).sum(1), kind="stable")[:_MAX_POSITIONS]
        if entry["objectType"] == "Fridge":  # Its inside is visible only from the front.
            target[1] += _FRIDGE_AIM_HEIGHT
            order = order[np.argsort(~_select_frontal_offsets(offsets[order]), kind="stable")]
        for position in self._positions[order]:
            delta_x, delta_y, delta_z = (target - position).tolist()
            yaw = round(math.degrees(math.atan2(delta_x, delta_z))) % 360
            pitch = math.degrees(math.atan2(_CAMERA_HEIGHT - delta_y, math.hypot(delta_x, delta_z)))
            horizons = (round(_PITCH_SCALE * pitch) + offset for offset in _HORIZON_OFFSETS)
            for horizon in dict.fromkeys(min(max(value, MIN_PITCH), MAX_PITCH) for value in horizons):
                teleport = _create_teleport(position.tolist(), yaw, horizon)
                if self.simulation.execute(teleport).success and self._get_entry(object_id)["visible"]:
                    yield teleport

    def _interact(self, action: ApiAction, target_id: str, max_retries: int) -> str:
        """Attempt `action` here and then from other viewpoints. Return the first error if all fail."""
        if (outcome := self.simulation.execute(action)).success:
            return ""
        if max_retries:
            agent = self.simulation.metadata["agent"]
            for _ in islice(self._visit_viewpoints(target_id), max_retries):
                if self.simulation.execute(action).success:
                    return ""
            pose = _get_vector(agent["position"]), agent["rotation"]["y"], agent["cameraHorizon"]
            self.simulation.execute(_create_teleport(*pose) | {"forceAction": True})
        error = outcome.error.replace(target_id, self.names.get_name(target_id))
        return error.rstrip(". ") or "the simulator rejected it"

    def _put_down(self, held_id: str, receptacle_id: str) -> None:
        if not (reason := self._check_receptacle(receptacle_id)):
            action = {
                "action": API_ACTIONS[PUT_DOWN],
                "objectId": held_id,
                "receptacleObjectId": receptacle_id,
                "forceAction": True,
                "placeStationary": True,
                "exactSize": parse_object_type(receptacle_id) in _EXACT_SIZE_TYPES,
            }
            if not (error := self._interact(action, receptacle_id, self._max_put_retries)):
                return
            reason = f"{self.names.get_name(held_id)} could not be put down: {error}."
        self._failed_put_counts[receptacle_id] += 1
        if self._failed_put_counts[receptacle_id] >= _FAILED_PUTS_BEFORE_DROP:
            self._drop_held()
            reason += " It was dropped instead."
        raise SkillError(reason)

    def _drop_held(self) -> None:
        if not (
            outcome := self.simulation.execute({"action": "DropHandObject", "forceAction": True})
        ).success:
            raise SkillError(f"The held object could not be dropped: {outcome.error}")


def _get_vector(point: Metadata) -> list[float]:
    return [point[axis] for axis in "xyz"]


def _select_frontal_offsets(offsets: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return a mask of the (x, z) `offsets` in front of an object: along the axis with the most offsets."""
    is_aligned = np.dot(DIRECTIONS, offsets.T) > _MIN_FRONTAL_COSINE * np.linalg.norm(offsets, axis=1)
    return is_aligned[is_aligned.sum(1).argmax()]


def _is_closed(entry: Metadata | None) -> bool:
    """Return whether `entry` hides its contents. A toilet is openable, but holds items when closed."""
    return bool(entry and entry["objectType"] in _ENCLOSURES and entry["openable"] and not entry["isOpen"])


def _create_teleport(position: list[float], yaw: float, horizon: float) -> ApiAction:
    coordinates = dict(zip("xyz", position, strict=True))
    return {"action": "TeleportFull", **coordinates, "rotation": yaw, "horizon": horizon, "snapToGrid": False}
