"""`train --goal-only`."""

import json
import shutil
from pathlib import Path

import numpy as np

import alfred_ext


def test_steps_affect_neither_the_scores_nor_the_predictions(cli, task_data):
    shutil.copytree(task_data, "data")
    options = ("--advised-episodes", 0, "--max-steps", 1, "--rate", 1e-9, "--play-share", 0)
    output = cli("train", "--data", "data", "--init", "alfred", "--goal-only", *options, "--out", "run")
    assert "goal sentences only" in " ".join(output.split())
    cli("evaluate", "--run", "run", "--out", "original")
    for path in Path("data/valid_seen").glob("*/*/traj_data.json"):
        content = json.loads(path.read_text())
        for annotation in content["turk_annotations"]["anns"]:
            annotation["high_descs"] = ["Slice the bread."] * len(annotation["high_descs"])
        path.write_text(json.dumps(content))
    cli("evaluate", "--run", "run", "--out", "edited")
    assert Path("original/predictions.jsonl").read_text() == Path("edited/predictions.jsonl").read_text()

    view = {
        "previous_action": None,
        "classes": np.zeros((100, 100), np.uint8),
        "depth": np.ones((100, 100), np.float32),
    }
    prediction = alfred_ext.load_agent("run").predict("Slice the bread.", goal="Take a mug.", frames=[view])
    assert "mug" in prediction.tokens and "bread" not in prediction.tokens
