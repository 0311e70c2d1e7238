"""Synthetic data sets in ALFRED's format, and helpers to edit and compare files."""

import json
import random
import sys
from itertools import accumulate, pairwise

import torch

from a2lctc import make_episode

ACTIONS_BY_PHRASE = {
    "turn left": ["RotateLeft_90"],
    "turn right": ["RotateRight_90"],
    "walk forward": ["MoveAhead_25"] * 3,
}
INTERACTION_STEPS = {
    "Pick up the mug.": ("PickupObject", ["PickupObject"]),
    "Open the drawer, put the mug in it and close it.": (
        "PutObject",
        ["OpenObject", "PutObject", "CloseObject"],
    ),
    "Switch on the lamp.": ("ToggleObject", ["ToggleObjectOn"]),
}
MASK_RUNS = [[300 * row + 100, 50] for row in range(100, 150)]
IMAGES_PER_ACTION = 2


def make_trajectory(seed, annotations=2):
    rng = random.Random(seed)
    steps, subgoals, low_actions = [], [], []
    for _ in range(rng.randint(1, 3)):
        navigation_phrases = [
            rng.choice(["turn left", "turn right"]),
            "walk forward",
            rng.choice(["turn left", "turn right"]),
        ]
        interaction_step = rng.choice(list(INTERACTION_STEPS))
        steps += [
            f"{navigation_phrases[0].capitalize()}, {navigation_phrases[1]}, then {navigation_phrases[2]}.",
            interaction_step,
        ]
        navigation_actions = [
            "LookDown_15",
            *(action for phrase in navigation_phrases for action in ACTIONS_BY_PHRASE[phrase]),
        ]
        for name, actions in (("GotoLocation", navigation_actions), INTERACTION_STEPS[interaction_step]):
            low_actions += [_make_low_action(action, len(subgoals)) for action in actions]
            subgoals.append(name)
    return {
        "images": [
            {
                "high_idx": 0,
                "image_name": f"{image_index:09}.png",
                "low_idx": image_index // IMAGES_PER_ACTION,
            }
            for image_index in range(IMAGES_PER_ACTION * len(low_actions))
        ],
        "plan": {
            "high_pddl": [
                {
                    "discrete_action": {"action": name, "args": []},
                    "high_idx": index,
                    "planner_action": {"action": name},
                }
                for index, name in enumerate([*subgoals, "NoOp"])
            ],
            "low_actions": low_actions,
        },
        "scene": {
            "dirty_and_empty": False,
            "floor_plan": "FloorPlan1",
            "init_action": {},
            "object_poses": [],
            "object_toggles": [],
            "scene_num": 1,
        },
        "task_id": f"trial_{seed}",
        "task_type": "pick_and_place_simple",
        "turk_annotations": {
            "anns": [{"high_descs": list(steps), "task_desc": "Tidy up."} for _ in range(annotations)]
        },
    }


def _make_low_action(name, high_idx):
    is_interaction = "Object" in name
    return {
        "api_action": {"action": name.split("_")[0], **({"objectId": "Mug|1|2|3"} if is_interaction else {})},
        "discrete_action": {"action": name, "args": {"mask": MASK_RUNS} if is_interaction else {}},
        "high_idx": high_idx,
    }


def write_data(root, train=12, valid=3):
    """Write a data set, and return the trajectory paths, those of the training split first."""
    paths = []
    for split, trajectory_count in (("train", train), ("valid_seen", valid), ("valid_unseen", valid)):
        for _ in range(trajectory_count):
            content = make_trajectory(len(paths))
            paths.append(root / split / "pick_and_place_simple-Mug" / content["task_id"] / "traj_data.json")
            paths[-1].parent.mkdir(parents=True)
            paths[-1].write_text(json.dumps(content, indent=4, sort_keys=True))
    return paths


def edit_json(path, mutate):
    content = json.loads(path.read_bytes())
    mutate(content)
    path.write_text(json.dumps(content, indent=4, sort_keys=True))


def read_all_files(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def make_toy_episodes(count, seed=0, phrases=(3, 7), words=("red", "green", "blue", "grey", "pink")):
    """Return episodes in which each word maps to a run of one action, and their true spans."""
    rng, episodes, true_spans = random.Random(seed), [], []
    for _ in range(count):
        texts, actions, spans, word_index = [], [], [], None
        for _ in range(rng.randint(*phrases)):
            word_index = rng.choice([index for index in range(len(words)) if index != word_index])
            texts.append(words[word_index] + rng.choice(["", " now", " again"]))
            spans.append((len(actions), len(actions) + rng.randint(1, 4)))
            actions += [f"act{word_index}"] * (spans[-1][1] - spans[-1][0])
        episodes.append(make_episode(phrases=texts, actions=actions))
        true_spans.append(spans)
    return episodes, true_spans


def write_feat_conv(paths):
    generator = torch.Generator().manual_seed(0)
    for path in paths:
        row_count = len(json.loads(path.read_bytes())["plan"]["low_actions"]) + 1
        torch.save(torch.rand(row_count, 512, 7, 7, generator=generator), path.with_name("feat_conv.pt"))


def build_command_line(*arguments):
    return [sys.executable, "-m", "alfred_ext", *map(str, arguments)]


def make_two_category_episodes(count, in_order=False):
    """Return navigate-then-interact episodes, with one or two phrases per pair, and their true spans."""
    templates = [
        ("approach the desk", "lift the pen", "fetch the pen", "PickupObject"),
        ("approach the drawer", "drop the pen", "deliver the pen", "PutObject"),
        ("approach the lamp", "press the switch", "light the room", "ToggleObjectOn"),
    ]
    rng, episodes, true_spans = random.Random(0), [], []
    for _ in range(count):
        steps = []
        for navigation_text, interaction_text, combined_text, action in (
            templates if in_order else rng.choices(templates, k=rng.randint(2, 4))
        ):
            navigation_actions = []
            for _ in range(rng.randint(1, 3)):
                navigation_actions += [
                    rng.choice(["RotateLeft_90", "RotateRight_90"]),
                    *["MoveAhead_25"] * rng.randint(1, 4),
                ]
            steps += (
                [(combined_text, [*navigation_actions, action])]
                if rng.random() < 0.5
                else [(navigation_text, navigation_actions), (interaction_text, [action])]
            )
        actions = [action for _, step_actions in steps for action in step_actions]
        objects = ["Pen" * ("Object" in action) for action in actions]
        episodes.append(make_episode(phrases=[text for text, _ in steps], actions=actions, objects=objects))
        true_spans.append(list(pairwise([0, *accumulate(len(step_actions) for _, step_actions in steps)])))
    return episodes, true_spans


def list_spans(alignment):
    return [(subtask.start, subtask.end) for subtask in alignment]


def compute_span_accuracy(alignments, true_spans):
    pairs = [
        pair
        for episode in zip(map(list_spans, alignments), true_spans, strict=True)
        for pair in zip(*episode, strict=True)
    ]
    return sum(predicted == expected for predicted, expected in pairs) / len(pairs)
