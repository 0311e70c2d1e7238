"""Replay ReAcTree's Unity transcripts as skills in the replica, and print how often the outcomes agree.

The transcripts are in resource/alfred/collect_llm/react_wm of github.com/Choi-JaeWoo/ReAcTree (88b737f).
They number objects by Unity's internal names, in descending order. For items, ALFRED stores those names. For
furniture it does not, so the numbers are inferred from the lists of visible objects, never from outcomes.
"""

import argparse
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_text
from alfred_ext.data.schema import Scene
from alfred_ext.data.trajectory import FILE_NAME, read_trajectory
from alfred_ext.worlds.grid import CELL_METRES
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.sensors import get_held_id
from alfred_ext.worlds.simulation import Simulation
from alfred_ext.worlds.skill_executor import SkillExecutor
from alfred_ext.worlds.skills import DROP, FIND, OPEN, PUT_DOWN, SLICE, TYPES_BY_VERB, SkillError

Name = tuple[str, int]
"""An object's type and its number in the transcripts."""

FILE_PATTERN = re.compile(r"(.+-(\d+))_(trial_.+)_ann_\d+\.txt")
STEP_PATTERN = re.compile(rf"^Act: (go to|{'|'.join(TYPES_BY_VERB)}) (\w+) \((\d+)\)\n(.*)", re.MULTILINE)
SUCCESS_PATTERN = re.compile(r"You (?!are |do not |put down failed)|There are no visible")
MAX_VIEW_TRIALS = 4
MATCHING_ROUNDS = 3
CONTENTS_WEIGHT = 0.5


class Step(NamedTuple):
    verb: str
    name: Name
    reply: str

    @property
    def succeeded(self) -> bool:
        return bool(SUCCESS_PATTERN.match(self.reply))

    def list_visible_names(self) -> set[Name]:
        return parse_names(self.reply.partition("You see")[2].partition(".")[0])


class Trial(NamedTuple):
    scene: Scene
    transcripts: list[list[Step]]


def parse_names(text: str) -> set[Name]:
    groups = re.findall(r"(\w+) \(([\d, ]+)\)", text)
    return {(object_type, int(number)) for object_type, numbers in groups for number in numbers.split(",")}


def read_trials(paths: list[Path], data: Path) -> list[Trial]:
    trials: dict[Path, Trial] = {}
    for path in paths:
        task, _, trial = FILE_PATTERN.findall(path.name)[0]
        if (source := data / "train" / task / trial / FILE_NAME) not in trials:
            trials[source] = Trial(read_trajectory(source).read_details().scene, [])
        steps = [
            Step(verb.replace("go to", FIND), (object_type, int(number)), reply)
            for verb, object_type, number, reply in STEP_PATTERN.findall(read_text(path, "a transcript"))
        ]
        trials[source].transcripts.append(steps)
    return list(trials.values())


def name_items(world: Replica, scene: Scene) -> dict[Name, str]:
    """Return the ids of the items of `scene`, which `world` has just restored."""
    names = [pose["objectName"] for pose in scene.object_poses]
    unity_names = [f"{name}(Clone)_copy_{i}" if name in names[:i] else name for i, name in enumerate(names)]
    items = dict(zip(unity_names, (entity for entity in world.objects if entity.is_item), strict=True))
    ids, counts = {}, Counter[str]()
    for unity_name in sorted(items, reverse=True):
        item = items[unity_name]
        counts[item.type] += 1
        ids[item.type, counts[item.type]] = item.id
    return ids


def list_visible_ids(simulation: Simulation, world: Replica, origin: list[float]) -> set[str]:
    """Face `origin` from the nearest cell, as the transcripts' `go to` does, and return the visible ids."""
    cell = min(
        sorted(world.room.walkable), key=lambda cell: math.dist(cell, np.divide(origin[::2], CELL_METRES))
    )
    x, z = cell[0] * CELL_METRES, cell[1] * CELL_METRES
    yaw = math.degrees(math.atan2(origin[0] - x, origin[2] - z))
    horizon = 0.9 * math.degrees(math.atan2(1.65 - origin[1], math.dist((x, z), origin[::2])))
    teleport = {"x": x, "z": z, "rotation": yaw, "horizon": horizon, "snapToGrid": False}
    simulation.execute({"action": "TeleportFull", **teleport})
    return {entry["objectId"] for entry in simulation.metadata["objects"] if entry["visible"]}


def name_furniture(world: Replica, trials: list[Trial]) -> dict[Name, str]:
    """Match numbers to one room's furniture, by the view after `go to` and the items that `open` reveals."""
    views: list[tuple[Name, set[Name], dict[str, set[str]], dict[Name, str]]] = []
    contents_votes = Counter[tuple[Name, str]]()
    visits = [
        {step.name: step for steps in trial.transcripts for step in steps[::-1] if step.verb == FIND}
        for trial in trials
    ]
    view_counts, ids_by_type = Counter[Name](), defaultdict(list)
    for trial, steps_by_name in sorted(zip(trials, visits, strict=True), key=lambda pair: -len(pair[1])):
        simulation = Simulation(world, trial.scene)
        item_ids, entities = name_items(world, trial.scene), {entity.id: entity for entity in world.objects}
        if not ids_by_type:
            for entity in world.objects:
                ids_by_type[entity.type] += [] if entity.is_item else [entity.id]
        for steps in trial.transcripts:
            for previous, step in pairwise(steps):
                revealed = step.list_visible_names() - previous.list_visible_names()
                for name in revealed & item_ids.keys() if step.verb == OPEN else ():
                    if parent := entities[item_ids[name]].parent:
                        contents_votes[step.name, parent.id] += 1
        visible_ids: dict[str, set[str]] = {}
        for name, step in steps_by_name.items():
            if len(ids_by_type[name[0]]) > 1 and view_counts[name] < MAX_VIEW_TRIALS:
                view_counts[name] += 1
                for object_id in set(ids_by_type[name[0]]) - visible_ids.keys():
                    visible_ids[object_id] = list_visible_ids(
                        simulation, world, entities[object_id].origin.tolist()
                    )
                views.append((name, step.list_visible_names(), visible_ids, item_ids))
    names = {step.name for trial in trials for steps in trial.transcripts for step in steps}
    matching = {(object_type, 1): ids[0] for object_type, ids in ids_by_type.items() if len(ids) == 1}
    for _ in range(MATCHING_ROUNDS):  # Later rounds also compare the furniture that earlier rounds matched.
        scores = defaultdict[tuple[Name, str], float](float)
        for name, visible_names, visible_ids, item_ids in views:
            known = matching | item_ids
            expected = {known[other] for other in visible_names if other in known}
            for object_id in ids_by_type[name[0]]:
                actual = visible_ids[object_id].intersection(known.values())
                scores[name, object_id] += (
                    len(actual & expected) / (len(actual | expected) or 1) / view_counts[name]
                )
        for key, count in contents_votes.items():
            scores[key] += CONTENTS_WEIGHT * math.log1p(count)
        for object_type, ids in ids_by_type.items():
            if ids and (rows := sorted(name for name in names if name[0] == object_type)):
                matrix = [[scores[name, object_id] for object_id in ids] for name in rows]
                matching = {name: value for name, value in matching.items() if name[0] != object_type}
                pairs = zip(*linear_sum_assignment(matrix, maximize=True), strict=True)
                matching |= {rows[row]: ids[column] for row, column in pairs}
    return matching


def renumber_slices(ids: dict[Name, str], world: Replica, step: Step) -> None:
    """Give the slices the numbers that Unity's reply lists, and the whole items the remaining numbers."""
    object_type = step.name[0]
    listed = parse_names(step.reply.partition("are sliced")[0].rpartition(".")[2])
    slice_names = sorted(name for name in listed if name[0] == object_type)
    old_names = sorted(name for name in ids if name[0] == object_type)
    whole_ids = [object_id for object_id in map(ids.pop, old_names) if "Sliced" not in object_id]
    slice_ids = sorted(
        (item.id for item in world.objects if item.type == f"{object_type}Sliced"), reverse=True
    )
    numbers = range(1, len(whole_ids) + len(slice_names) + 1)
    whole_names = [(object_type, number) for number in numbers if (object_type, number) not in slice_names]
    ids.update(zip(whole_names, whole_ids, strict=False))
    ids.update(zip(slice_names, slice_ids, strict=False))


def replay_transcript(
    world: Replica, scene: Scene, steps: list[Step], furniture_ids: dict[Name, str]
) -> Iterator[tuple[Step, bool, str]]:
    """Yield each step with the replica's outcome and feedback. A put gets one attempt, as it did in Unity."""
    executor = SkillExecutor(Simulation(world, scene), max_put_retries=0)
    ids = furniture_ids | name_items(world, scene)
    for step in steps:
        object_id, held_id = ids.get(step.name), get_held_id(executor.simulation.metadata)
        try:
            if object_id is None:
                executor.receptacle_id = None if step.verb != OPEN else executor.receptacle_id
                raise SkillError(f"The replica has no match for {step.name[0]}.")
            if step.verb == PUT_DOWN and not (executor.receptacle_id and object_id == held_id):
                raise SkillError("The object is not held, or no receptacle was found.")
            succeeded, feedback = True, executor.apply_verb(step.verb, object_id)
        except SkillError as error:
            succeeded, feedback = False, str(error)
        if step.verb == PUT_DOWN and not succeeded:  # The transcripts' controller drops after a failed put.
            receptacle_id = executor.receptacle_id
            with suppress(SkillError):
                executor.apply_verb(DROP, held_id or "")
            executor.receptacle_id = receptacle_id
        if step.verb == SLICE and step.succeeded:
            renumber_slices(ids, world, step)
        yield step, succeeded, feedback


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transcripts", type=Path, help="ReAcTree's react_wm directory")
    parser.add_argument("data", type=Path, help="ALFRED's json_2.1.0 directory")
    parser.add_argument("--room-stride", type=int, default=1, help="replay only every nth room")
    options = parser.parse_args()
    paths_by_room = defaultdict(list)
    for path in sorted(options.transcripts.glob("*.txt")):
        if match := FILE_PATTERN.fullmatch(path.name):
            paths_by_room[int(match[2])].append(path)
    if not paths_by_room:
        raise UserError(f"{options.transcripts}: no transcripts named TASK_trial_ID_ann_N.txt")
    world, counts, causes = Replica(), defaultdict(Counter), Counter[str]()
    for room in sorted(paths_by_room)[:: options.room_stride]:
        trials = read_trials(paths_by_room[room], options.data)
        furniture_ids = name_furniture(world, trials)
        for scene, steps in ((trial.scene, steps) for trial in trials for steps in trial.transcripts):
            has_diverged = False
            for step, succeeded, feedback in replay_transcript(world, scene, steps, furniture_ids):
                agrees = succeeded == step.succeeded
                for row in (counts[step.verb], counts["all"]):
                    row.update(total=1, agreed=agrees, failed=not step.succeeded)
                    row.update(both_failed=agrees and not succeeded)
                    row.update(in_sync=not has_diverged, agreed_in_sync=agrees and not has_diverged)
                if not (agrees or has_diverged):
                    cause = step.reply.partition(".")[0] if succeeded else feedback
                    cause = re.sub(r"\b(?!The|You|No\b|Find)[A-Z]\w+( \(\d+\))?", "X", cause)
                    causes[
                        f"{step.verb} fails only in {'Unity' if succeeded else 'the replica'}: {cause}"
                    ] += 1
                    has_diverged = True
    print(
        "skill, count, same outcome, same up to the first disagreement, Unity's failures, of those reproduced"
    )
    for verb, row in counts.items():
        print(
            f"{verb}, {row['total']}, {row['agreed'] / row['total']:.1%}, "
            f"{row['agreed_in_sync'] / (row['in_sync'] or 1):.1%}, "
            f"{row['failed']}, {row['both_failed'] / (row['failed'] or 1):.1%}"
        )
    print("\nFirst disagreements of a transcript:")
    for cause, count in causes.most_common(15):
        print(count, cause)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(str(error)) from None
