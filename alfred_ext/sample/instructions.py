"""English instructions for a demonstration, with the true span of every phrase."""

import random
import re

from a2lctc.records import Subtask
from alfred_ext.data.schema import Annotation
from alfred_ext.sample.expert import ActionGroup
from alfred_ext.sample.tasks import Demonstration
from alfred_ext.worlds.goals import (
    CLEAN_TASK,
    COOL_TASK,
    HEAT_TASK,
    LOOK_TASK,
    MOVABLE_RECEPTACLE_TASK,
    SIMPLE_TASK,
    TWO_OBJECT_TASK,
)

_PHRASE_TEMPLATES = {
    "look": "look {side}|tilt your head {side}",
    "look_at": "look {side}|look {side} at the {furniture}",
    "turn": "turn {side}|turn {side}|turn to the {side}|turn to your {side}|make a {side}",
    "turn_around": "turn around|turn around|turn all the way around|spin around",
    "face": "turn {side} to face the {furniture}|turn {side} to the {furniture}",
    "last_turn": "turn {side}|turn {side} to face the {furniture}|face the {furniture} on your {side}",
    "walk": "take {steps}|walk {steps}|go forward {steps}|move ahead {steps}|take {steps} forward",
    "walk_beside": "take {steps} to the {furniture}|walk {steps} to reach the {furniture}|"
    "walk until you are beside the {furniture}",
    "walk_to": "walk to the {furniture}|go to the {furniture}|head over to the {furniture}|"
    "walk straight to the {furniture}|move up to the {furniture}|take {steps} to the {furniture}",
    "walk_to_obstacle": "walk as far as you can|go straight as far as possible|walk {steps}|take {steps}",
    "open": "open the {furniture}|open it up|pull the {furniture} open",
    "close": "close the {furniture}|close it|shut the {furniture}",
    "pick": "pick up the {item}|take the {item}|grab the {item}|pick up the {item} {on} the {furniture}|"
    "take the {item} from the {furniture}",
    "pick_second": "pick up the other {item}|take another {item}|grab the second {item}|"
    "take the other {item} from the {furniture}",
    "put": "put the {item} {on} the {furniture}|place the {item} {on} the {furniture}|"
    "set it down {on} the {furniture}|leave the {item} {on} the {furniture}|put it {on} the {furniture}",
    "chill": "chill the {item} in the {furniture}|put the {item} in the {furniture} to cool|"
    "let it cool inside",
    "wash": "turn on the {furniture}|rinse it|wash the {item}|run the water",
    "cook": "turn on the {furniture}|heat it up|cook the {item}|start the {furniture}",
    "switch_off": "turn off the {furniture}|switch it off",
    "take_back": "take it out|take the {item} back out|remove the {item} from the {furniture}|"
    "pick it up again",
    "slice": "slice the {item}|cut the {item} into slices|cut up the {item} {on} the {furniture}",
    "light": "turn on the {furniture}|switch on the {furniture}|turn the {furniture} on",
}
_OMISSION_PROBABILITIES = {
    "look": 0.9,
    "look_at": 0.8,
    "last_turn": 0.3,
    "open": 0.45,
    "close": 0.55,
    "switch_off": 0.55,
}
"""The probability of omitting a phrase, by category. An agent can infer these actions from its view."""
_GOAL_TEMPLATES = {
    SIMPLE_TASK: "put {an_item} {on} the {furniture}|move the {item} to the {furniture}",
    TWO_OBJECT_TASK: "put two {items} {on} the {furniture}|move two {items} to the {furniture}",
    LOOK_TASK: "examine {an_item} by the light of the {furniture}|"
    "carry the {item} to the {furniture} and turn it on",
    CLEAN_TASK: "put a clean {item} {on} the {furniture}|wash the {item} and leave it {on} the {furniture}",
    HEAT_TASK: "put a warm {item} {on} the {furniture}|heat the {item} and leave it {on} the {furniture}",
    COOL_TASK: "put a cold {item} {on} the {furniture}|chill the {item} and leave it {on} the {furniture}",
    MOVABLE_RECEPTACLE_TASK: "put a {receptacle} with {an_item} in it {on} the {furniture}|"
    "take the {item} to the {furniture} in a {receptacle}",
}
_NOUNS = {
    "ArmChair": "armchair",
    "BasketBall": "basketball",
    "BathtubBasin": "bathtub|tub",
    "Boots": "boot",
    "Bread": "loaf",
    "CD": "disc",
    "CounterTop": "counter",
    "DeskLamp": "desk lamp|lamp",
    "Faucet": "faucet|tap",
    "FloorLamp": "floor lamp|lamp",
    "Fridge": "fridge|refrigerator",
    "GarbageCan": "garbage can|bin",
    "Glassbottle": "glass bottle",
    "SinkBasin": "sink",
    "Sofa": "sofa|couch",
    "TVStand": "television stand",
}
"""Nouns by object type. Any other type uses the words of its name."""
_PLURAL_ENDINGS = {"f$|fe$": "ves", "(?<=ch|sh|to)$|(?<=x)$": "es", "$": "s"}
_CONTAINER_TYPES = frozenset(
    "BathtubBasin Bowl Box Cabinet Drawer Fridge GarbageCan Microwave Pan Pot Safe SinkBasin".split()  # noqa: SIM905
)
_SEPARATORS = (", ", ", ", " and ", " and ", " then ", ", then ", ", and ", " and then ", ". ", ". Then ")
NUMBER_WORDS = dict(enumerate("one two three four five six seven eight nine ten".split(), 1))  # noqa: SIM905


def annotate_demonstration(
    demonstration: Demonstration, rng: random.Random
) -> tuple[Annotation, list[Subtask]]:
    steps, subtasks, start = [], [], 0
    for index, subgoal in enumerate(demonstration.subgoals):
        text = ""
        for phrase, action_count in _sample_phrases(subgoal.groups, rng):
            text += rng.choice(_SEPARATORS) if text else ""
            if not text or text.endswith(". "):
                phrase = phrase.capitalize()
            chars = (len(text), len(text) + len(phrase))
            subtasks.append(Subtask(phrase, index, chars, start, start + action_count))
            text, start = text + phrase, start + action_count
        steps.append(text + rng.choice((".", ".", "")))
    goal = _fill_template(
        _GOAL_TEMPLATES[demonstration.task_type],
        demonstration.item_type,
        demonstration.destination_type,
        rng,
        receptacle=_sample_noun(demonstration.targets.mrecep_target, rng),
    )
    return Annotation(goal.capitalize() + ".", tuple(steps)), subtasks


def _sample_phrases(groups: list[ActionGroup], rng: random.Random) -> list[tuple[str, int]]:
    """Return each phrase of one step with its number of actions.

    An unmentioned action belongs to the phrase before it or, if it opens a door or begins the step,
    to the phrase after it. Every step has a phrase.
    """
    phrases: list[tuple[str, int]] = []
    pending_count = 0
    for group in groups:
        count, is_required = len(group.actions), group is groups[-1] and not phrases
        if is_required or rng.random() >= _OMISSION_PROBABILITIES.get(group.category, 0):
            steps = f"{NUMBER_WORDS.get(count, count)} step{'s' * (count > 1)}"
            text = _fill_template(
                _PHRASE_TEMPLATES[group.category],
                group.item_type,
                group.furniture_type,
                rng,
                side=group.side,
                steps=steps,
            )
            phrases.append((text, pending_count + count))
            pending_count = 0
        elif group.category == "open" or not phrases:
            pending_count += count
        else:
            phrases[-1] = (phrases[-1][0], phrases[-1][1] + count)
    return phrases


def _fill_template(
    templates: str, item_type: str, furniture_type: str, rng: random.Random, **words: str
) -> str:
    item = _sample_noun(item_type, rng)
    pattern = next(pattern for pattern in _PLURAL_ENDINGS if re.search(pattern, item))
    return rng.choice(templates.split("|")).format(
        item=item,
        items=re.sub(pattern, _PLURAL_ENDINGS[pattern], item, count=1),
        an_item=f"an {item}" if item.startswith(tuple("aeiou")) else f"a {item}",
        furniture=_sample_noun(furniture_type, rng),
        on="in" if furniture_type in _CONTAINER_TYPES else "on",
        **words,
    )


def _sample_noun(object_type: str, rng: random.Random) -> str:
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", object_type).lower().replace("sliced", "slice")
    return rng.choice(_NOUNS.get(object_type, words).split("|"))
