"""The text of skills: EB-ALFRED's vocabulary, a parser, and the names of a room's objects."""

import re
import reprlib
from collections import defaultdict
from difflib import get_close_matches
from typing import NamedTuple

from alfred_ext.data.classes import CLASSES, FURNITURE
from alfred_ext.worlds.contract import Metadata

FIND, PICK_UP, PUT_DOWN, DROP, DONE = "find", "pick up", "put down", "drop", "done"
OPEN, CLOSE, TURN_ON, TURN_OFF, SLICE = "open", "close", "turn on", "turn off", "slice"

_PICKUPABLE_NAMES = """
AlarmClock Apple BaseballBat BasketBall Book Bowl Box Bread ButterKnife CD Candle CellPhone Cloth CreditCard
Cup DishSponge Egg Fork Glassbottle HandTowel Kettle KeyChain Knife Ladle Laptop Lettuce Mug Newspaper Pan Pen
Pencil PepperShaker Pillow Plate Plunger Pot Potato RemoteControl SaltShaker SoapBar SoapBottle Spatula Spoon
SprayBottle Statue TennisRacket TissueBox Tomato ToiletPaper Vase Watch WateringCan WineBottle
"""
_PICKUPABLE = tuple(sorted(_PICKUPABLE_NAMES.split()))
_UNLISTED_FURNITURE = {"BathtubBasin", "HandTowelHolder", "SinkBasin", "TVStand", "TowelHolder"}
_OPENABLE = ("Box", "Cabinet", "Drawer", "Fridge", "Laptop", "Microwave", "Safe")
_TOGGLEABLE = ("DeskLamp", "Faucet", "FloorLamp", "Microwave")
TYPES_BY_VERB = {
    FIND: tuple(sorted({*_PICKUPABLE, *(FURNITURE - _UNLISTED_FURNITURE)})),
    PICK_UP: _PICKUPABLE,
    PUT_DOWN: ("",),
    DROP: ("",),
    OPEN: _OPENABLE,
    CLOSE: _OPENABLE,
    TURN_ON: _TOGGLEABLE,
    TURN_OFF: _TOGGLEABLE,
    SLICE: ("Apple", "Bread", "Lettuce", "Potato", "Tomato"),
}
"""EB-ALFRED's 162 skills. The parser also accepts every other name in `CLASSES`."""
INSTANCE_VERBS = (FIND, OPEN, CLOSE)
"""With these verbs a name without a number is instance 1. With the others it is the nearest instance."""

_VERB_ALIASES = {verb: verb for verb in (*TYPES_BY_VERB, DONE)} | {"go to": FIND}
_SKILL_PATTERN = re.compile(rf"({'|'.join(_VERB_ALIASES)})(?: (?:(?:an?|the) )?(.+))?")
_NUMBERED_NAME_PATTERN = re.compile(r"(.+?)[ _]?\(?([0-9]{1,4})\)?")
_HELD_OBJECT = "object in hand"
_TYPES_BY_KEY = {name.casefold(): name.removesuffix("Basin") for name in CLASSES[1:]}
MAX_SKILL_LENGTH = 200
_TEXT_REPR = reprlib.Repr()
_TEXT_REPR.maxstring = MAX_SKILL_LENGTH


class SkillError(Exception):
    """The skill fails. The message is the feedback for the planner."""


class Skill(NamedTuple):
    verb: str
    object_type: str = ""
    """Empty for `DONE` and for the object in hand."""
    number: int | None = None

    @property
    def name(self) -> str:
        return self.object_type if self.number in (None, 1) else f"{self.object_type}_{self.number}"

    def __str__(self) -> str:
        article = "a" if self.verb == FIND else "the"
        return DONE if self.verb == DONE else f"{self.verb} {article} {self.name or _HELD_OBJECT}"


def parse_skill(text: str) -> Skill:
    """Parse `text`, ignoring case, articles and surrounding punctuation. Raise `SkillError` with a hint."""
    normalized = " ".join(text.casefold().split()).strip(" .,!\"'`")
    match = _SKILL_PATTERN.fullmatch(normalized) if len(normalized) <= MAX_SKILL_LENGTH else None
    if match is None:
        skills = {str(skill).casefold(): str(skill) for skill in _BASE_SKILLS}
        hint = _suggest_match(normalized[:MAX_SKILL_LENGTH], skills)
        verbs = ", ".join((*TYPES_BY_VERB, DONE))
        raise SkillError(f"{_TEXT_REPR.repr(text)} is not a skill. {hint or f'Start with one of: {verbs}.'}")
    verb, name = _VERB_ALIASES[match[1]], match[2]
    if verb == DONE:
        if name:
            raise SkillError(f"{text!r} is not a skill. '{DONE}' takes no object.")
        return Skill(DONE)
    if verb in (PUT_DOWN, DROP) and name in (None, _HELD_OBJECT):
        return Skill(verb)
    if name is None:
        raise SkillError(f"'{verb}' needs an object, as in '{Skill(verb, TYPES_BY_VERB[verb][0])}'.")
    numbered = _NUMBERED_NAME_PATTERN.fullmatch(name)
    name, number = (numbered[1], int(numbered[2])) if numbered else (name, None)
    key = re.sub(r"[ _-]", "", name)
    if key not in _TYPES_BY_KEY:
        object_types = _PICKUPABLE if verb in (PUT_DOWN, DROP) else TYPES_BY_VERB[verb]
        hint = _suggest_match(key, {item.casefold(): str(Skill(verb, item, number)) for item in object_types})
        example = f"A valid skill is '{Skill(verb, TYPES_BY_VERB[verb][0])}'."
        raise SkillError(f"{name!r} is not an object type. {hint or example}")
    return Skill(verb, _TYPES_BY_KEY[key], number)


def _suggest_match(key: str, skills_by_key: dict[str, str]) -> str:
    """Return a hint with the most similar skills, or an empty string. It reveals nothing about the room."""
    matches = get_close_matches(key, skills_by_key, n=3)
    return f"Did you mean {' or '.join(repr(skills_by_key[match]) for match in matches)}?" if matches else ""


_BASE_SKILLS = [Skill(verb, name) for verb, names in TYPES_BY_VERB.items() for name in names]


class ObjectNames:
    """Numbers the objects of each type in the order of their ids, so that all worlds agree.

    A basin takes the name of its sink or bathtub, since only the basin is a receptacle.
    """

    def __init__(self, metadata: Metadata) -> None:
        self.ids_by_type: dict[str, list[str]] = defaultdict(list)
        self.skills_by_id: dict[str, dict[str, str]] = {}
        """The text of each listed skill that applies to an object, by verb."""
        self._instances: dict[str, tuple[str, int]] = {}
        self.add_objects(metadata)

    def add_objects(self, metadata: Metadata) -> None:
        """Name the objects that are new in `metadata`, such as slices. Existing names do not change."""
        types = {entry["objectId"]: entry["objectType"] for entry in metadata["objects"]}
        types_with_basin = {name.removesuffix("Basin") for name in types.values() if name.endswith("Basin")}
        for object_id in sorted(types.keys() - self._instances.keys()):
            if types[object_id] not in types_with_basin:
                object_type = types[object_id].removesuffix("Basin")
                self.ids_by_type[object_type].append(object_id)
                self._instances[object_id] = object_type, len(self.ids_by_type[object_type])
                self.skills_by_id[object_id] = {
                    verb: str(self.create_skill(verb, object_id))
                    for verb, object_types in TYPES_BY_VERB.items()
                    if object_type.removesuffix("Sliced") in object_types
                }

    def create_skill(self, verb: str, object_id: str) -> Skill:
        """Return the skill that applies `verb` to `object_id`, as `list_skills` words it."""
        object_type, number = self._instances.get(object_id) or (object_id.partition("|")[0], 1)
        if verb in INSTANCE_VERBS:
            return Skill(verb, object_type, number)
        return Skill(verb) if verb in (PUT_DOWN, DROP) else Skill(verb, object_type.removesuffix("Sliced"))

    def get_name(self, object_id: str) -> str:
        return self.create_skill(FIND, object_id).name

    def list_skills(self) -> list[str]:
        """Return EB-ALFRED's skills, followed by those for further instances and for slices."""
        room_skills = (text for texts in self.skills_by_id.values() for text in texts.values())
        return list(dict.fromkeys([*map(str, _BASE_SKILLS), *room_skills]))
