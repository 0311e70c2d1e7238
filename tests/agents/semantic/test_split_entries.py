"""The effect of a split file's entries on a rollout."""

import json
from pathlib import Path

import alfred_ext
from alfred_ext.data.actions import STOP
from alfred_ext.data.schema import Annotation
from alfred_ext.worlds.contract import Decision


class RecordingPolicy:
    def reset(self, episode):
        self.annotation = episode.annotation

    def act(self, frame, previous_action):
        return Decision(STOP)


def test_rollout_uses_the_entry_text_and_reports_moved_episodes(task_data):
    training_entry, held_out_entry = ({"task": f"task/trial_{index}", "repeat_idx": 0} for index in range(2))
    splits = {"train": [training_entry], "valid_seen": [held_out_entry | {"instruction": "Tidy up."}]}
    Path("splits.json").write_text(json.dumps(splits))
    policy = RecordingPolicy()
    metrics = alfred_ext.rollout(
        policy, data=task_data, splits="splits.json", split="valid_seen", world="replica"
    )
    assert policy.annotation == Annotation("Tidy up.", ("Tidy up.",))
    assert "valid_seen has 1 episode(s) of train/" in metrics["caveats"]
