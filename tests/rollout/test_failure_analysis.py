"""Each policy is the expert with one injected error."""

import json
from itertools import chain, islice, repeat, takewhile
from pathlib import Path

import pytest

from alfred_ext.data.actions import NAVIGATION, STOP
from alfred_ext.data.corpus import read_corpus
from alfred_ext.rollout import rollout
from alfred_ext.rollout.failure_analysis import CAUSES, diagnose_failure
from alfred_ext.rollout.trace import Step, TracedRecord, compute_expert_path
from alfred_ext.worlds.contract import Decision
from alfred_ext.worlds.goals import HEAT_TASK, SIMPLE_TASK
from tests.rollout.test_rollout import FAILING_PICKUP, TURN, _episodes_by_annotation, run_script  # noqa: F401

PICKUP_AND_PUT_ACTIONS = ("PickupObject", "PutObject")


def get_cause_counts(metrics):
    return {cause: count for cause, count in metrics["valid_seen"]["failures_by_cause"].items() if count}


def find_simple_trajectory(corpus):
    simple_trajectories = (
        trajectory for trajectory in corpus.list_trajectories() if trajectory.task_type == SIMPLE_TASK
    )
    return next(trajectory for trajectory in simple_trajectories if "SliceObject" not in trajectory.actions)


def iterate_leading_navigation(expert_decisions):
    return takewhile(lambda decision: decision.action in NAVIGATION, expert_decisions)


def raise_after_two_steps(_, expert_decisions):
    yield from islice(expert_decisions, 2)
    raise RuntimeError("injected")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (lambda _, expert_decisions: [], "stopped_early"),
        (lambda _, expert_decisions: iterate_leading_navigation(expert_decisions), "stopped_early"),
        (lambda _, expert_decisions: repeat(FAILING_PICKUP), "out_of_tries"),
        (
            lambda _, expert_decisions: chain(
                iterate_leading_navigation(expert_decisions), repeat(FAILING_PICKUP)
            ),
            "out_of_tries",
        ),
        (
            lambda _, expert_decisions: chain(iterate_leading_navigation(expert_decisions), repeat(TURN)),
            "out_of_steps",
        ),
    ],
)
def test_cause_is_the_termination_reason_unless_navigation_failed(run_script, script, cause):  # noqa: F811
    assert get_cause_counts(run_script(script)) == {cause: 7}


@pytest.mark.parametrize("final_decisions", [[], repeat(FAILING_PICKUP), repeat(TURN)])
def test_rotating_in_place_has_cause_never_arrived(run_script, small_corpus, final_decisions):  # noqa: F811
    def starts_far_from_target(trajectory):
        details = trajectory.read_details()
        x, z = map(int, details.plan.high_pddl[0].planner_action["location"].split("|")[1:3])
        start = details.scene.init_action
        return abs(complex(x / 4 - start["x"], z / 4 - start["z"])) > 0.5

    distant_start_count = sum(
        map(starts_far_from_target, (episode.trajectory for episode in small_corpus.episodes["valid_seen"]))
    )
    counts = get_cause_counts(
        run_script(lambda _, expert_decisions: chain([TURN] * 60, final_decisions), limit=None)
    )
    assert counts["never_arrived"] == distant_start_count > 10


def test_stop_after_exceeding_the_action_budget_has_cause_wandered(run_script):  # noqa: F811
    metrics = run_script(
        lambda _, expert_decisions: chain(iterate_leading_navigation(expert_decisions), [TURN] * 200),
        max_steps=1000,
    )
    assert get_cause_counts(metrics) == {"wandered": 7}


def test_exception_is_the_error_cause_and_success_has_no_cause(run_script):  # noqa: F811
    def generate_decisions(episode, expert_decisions):
        return (
            raise_after_two_steps(episode, expert_decisions)
            if episode.trajectory.task_type == HEAT_TASK
            else expert_decisions
        )

    assert get_cause_counts(run_script(generate_decisions)) == {"error": 1}


def test_unheated_object_has_cause_skipped_step(run_script):  # noqa: F811
    def generate_decisions(episode, expert_decisions):
        subgoal_types = [
            subgoal.type for subgoal in episode.subgoals for _ in range(subgoal.start, subgoal.end)
        ]
        return [
            decision
            for decision, subgoal_type in zip(expert_decisions, subgoal_types, strict=True)
            if subgoal_type != "HeatObject"
        ]

    assert get_cause_counts(run_script(generate_decisions)) == {"skipped_step": 1}


def test_pickup_after_the_last_milestone_has_cause_goal_unmet(run_script):  # noqa: F811
    def generate_decisions(episode, expert_decisions):
        pickup = Decision(
            "PickupObject", target_class=episode.trajectory.read_details().pddl_params.object_target
        )
        return [*expert_decisions, *[pickup] * (episode.trajectory.task_type == SIMPLE_TASK)]

    assert get_cause_counts(run_script(generate_decisions)) == {"goal_unmet": 1}


@pytest.mark.parametrize("action", PICKUP_AND_PUT_ACTIONS)
def test_wrong_object_and_wrong_receptacle_are_distinguished(run_script, action):  # noqa: F811
    """Pick up another class at the first pickup, or put the object in another receptacle."""

    def generate_decisions(episode, expert_decisions):
        expert_decisions, pickup_index = (
            list(expert_decisions),
            episode.trajectory.actions.index("PickupObject"),
        )
        if action == "PickupObject":
            other_classes = [name for name in OBJECT_CLASSES if name not in episode.trajectory.objects]
            return [
                *expert_decisions[:pickup_index],
                *(Decision(action, target_class=name) for name in other_classes[:9]),
            ]
        receptacles = [name for name in RECEPTACLE_CLASSES if name not in episode.trajectory.objects]
        return [
            *expert_decisions[: pickup_index + 1],
            *(Decision(action, target_class=name) for name in receptacles),
        ]

    counts = get_cause_counts(run_script(generate_decisions, limit=None))
    records = [json.loads(path.read_text()) for path in Path("out/episodes/valid_seen").iterdir()]
    wrong_interaction_count = sum(
        any(step[0] == action and not step[2] for step in record["trace"]) for record in records
    )
    assert (
        counts["wrong_object" if action == "PickupObject" else "wrong_receptacle"]
        == wrong_interaction_count
        > 0
    )


OBJECT_CLASSES = (
    "Apple",
    "Mug",
    "Book",
    "Tomato",
    "Potato",
    "Bowl",
    "Cup",
    "Bread",
    "Plate",
    "Pencil",
    "Egg",
)
RECEPTACLE_CLASSES = ("CounterTop", "DiningTable", "SideTable", "Shelf", "Desk", "Sofa")


def test_wrong_interaction_before_a_reached_milestone_is_ignored(small_corpus):
    trajectory = find_simple_trajectory(small_corpus)
    pose, pickup_index = (
        compute_expert_path(trajectory.read_details())[-1],
        trajectory.actions.index("PickupObject"),
    )
    interactions = [
        ("PickupObject", "Vase"),
        ("PutObject", "Safe"),
        ("PickupObject", trajectory.objects[pickup_index]),
    ]
    for count, cause in ((2, "wrong_object"), (3, "stopped_early")):
        trace = [
            Step(*interaction, "", pose, None, None, None)
            for interaction in (*interactions[:count], (STOP, ""))
        ]
        assert diagnose_failure(trajectory, TracedRecord(trace=trace)).cause == cause


def test_put_of_a_wrong_object_reaches_no_milestone(small_corpus):
    trajectory = find_simple_trajectory(small_corpus)
    pose = compute_expert_path(trajectory.read_details())[-1]
    item, receptacle = (
        trajectory.objects[trajectory.actions.index(action)] for action in PICKUP_AND_PUT_ACTIONS
    )
    for second_item, cause in (("Vase", "wrong_receptacle"), (item, "goal_unmet")):
        interactions = zip(PICKUP_AND_PUT_ACTIONS * 2, (item, "Safe", second_item, receptacle), strict=True)
        trace = [Step(*interaction, "", pose, None, None, None) for interaction in interactions]
        assert diagnose_failure(trajectory, TracedRecord(trace=trace)).cause == cause


def test_expert_trace_equals_the_demonstration(small_sample, small_corpus):
    rollout(expert=True, data=small_sample, split="valid_seen", limit=7, out="out")
    for trajectory in {episode.trajectory for episode in small_corpus.episodes["valid_seen"]}:
        (path,) = Path("out/episodes/valid_seen").glob(f"*{trajectory.task_id}*")
        *trace, stop_step = json.loads(path.read_text())["trace"]
        assert [tuple(step[:2]) for step in trace] == list(
            zip(trajectory.actions, trajectory.objects, strict=True)
        )
        assert [step[3] for step in trace] == [
            [pose.x, pose.z, pose.yaw] for pose in compute_expert_path(trajectory.read_details())[1:]
        ]
        assert stop_step[0] == STOP


def test_cause_counts_are_printed_and_records_without_a_trace_load(cli, small_sample):
    command = ("rollout", "--expert", "--data", small_sample, "--limit", 3, "--max-steps", 1, "--out", "out")
    assert "Failures by cause: 3 out of steps." in cli(*command)
    path = min(Path("out/episodes/valid_seen").iterdir())
    record = json.loads(path.read_text())
    path.write_text(json.dumps({key: record[key] for key in record.keys() - {"trace", "phrases"}}))
    assert "Failures by cause: 2 out of steps, 1 not recorded." in cli(*command)


def test_the_manual_defines_every_cause():
    manual = (Path(__file__).parents[2] / "docs" / "evaluation.md").read_text()
    assert [cause for cause in CAUSES if f"| `{cause}` |" not in manual] == []


def test_real_demonstrations_reach_their_milestones_at_the_planned_positions(real_data):
    corpus = read_corpus(real_data / "json_2.1.0", None, ["valid_seen"])
    matches = []
    for trajectory in corpus.list_trajectories():
        details = trajectory.read_details()
        path = compute_expert_path(details)
        steps = zip(trajectory.actions, trajectory.objects, path[1:], strict=True)
        trace = [Step(action, target, "", pose, None, None, None) for action, target, pose in steps]
        assert diagnose_failure(trajectory, TracedRecord(trace=trace)).cause == "goal_unmet"
        for subgoal, planned_subgoal in zip(
            trajectory.planned_subgoals, details.plan.high_pddl, strict=False
        ):
            if subgoal.type == "GotoLocation":
                x, z = map(int, planned_subgoal.planner_action["location"].split("|")[1:3])
                matches.append((path[subgoal.end].x, path[subgoal.end].z) == (x / 4, z / 4))
    assert (sum(matches), len(matches)) == (797, 798)  # One demonstration ends before its planned position.
