"""`alfred-ext evaluate`: scores a trained agent offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from alfred_ext.agents.examples import ExampleBuilder, drop_failed_replays, list_data_caveats
from alfred_ext.agents.provenance import Provenance, fingerprint_examples
from alfred_ext.agents.registry import create_agent
from alfred_ext.agents.trained_runs import find_run, hash_weights, read_input_paths
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, to_optional_path, write_bytes
from alfred_ext.core.run_directory import find_latest_run, open_run_directory, write_metrics
from alfred_ext.data.corpus import Corpus, read_corpus
from alfred_ext.data.layout import VALIDATION_SPLITS
from alfred_ext.data.splits import get_metrics_key, select_default_splits
from alfred_ext.perception.feature_extraction import require_features
from alfred_ext.worlds.settings import RoomGeometryName, get_room_geometry
from seq2seq.checkpoint import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, load_checkpoint
from seq2seq.devices import choose_device
from seq2seq.evaluation import predict, score_predictions

PREDICTIONS = "predictions.jsonl"
CHECKPOINTS = {"best": BEST_CHECKPOINT_FILE, "last": LAST_CHECKPOINT_FILE}


def evaluate(
    run: PathLike | None = None,
    data: PathLike | Corpus | None = None,
    *,
    splits: PathLike | None = None,
    split: str | Sequence[str] = (),
    checkpoint: Literal["best", "last"] = "best",
    features: PathLike | None = None,
    resnet: str | None = None,
    room_geometry: RoomGeometryName | None = None,
    device: str = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score the agent in `run`, as `alfred-ext evaluate` does. No stored annotation is read.

    The arguments are the command's options; the data, split file and features default to the run's.
    Return the content of `metrics.json`, with that file's directory under the key `run`.
    """
    run = find_run(Path(run)) if run else find_latest_run("train")
    if (file := CHECKPOINTS.get(checkpoint)) is None:
        raise UserError(f"`checkpoint` is {checkpoint!r}, expected 'best' or 'last'")
    header, agent, _ = load_checkpoint(run / file, choose_device(device))
    provenance, weights_hash = Provenance.from_header(header), hash_weights(run, file)
    split_names = [split] if isinstance(split, str) else list(dict.fromkeys(split))
    inputs = read_input_paths(run, data.root if isinstance(data, Corpus) else to_optional_path(data))
    if not isinstance(data, Corpus):
        if (root := data or inputs.get("data")) is None:
            raise UserError(f"{run} does not record its data; give --data")
        split_file = to_optional_path(splits) or inputs.get("splits")
        data = read_corpus(root, split_file, split_names or select_default_splits(Path(root), split_file))
    if not split_names:
        defaults = (*VALIDATION_SPLITS, *select_default_splits(data.root, data.split_file))
        split_names = [name for name in dict.fromkeys(defaults) if name in data.episodes] or [defaults[0]]
    for episode in (episode for name in split_names for episode in data.require_episodes(name)):
        if not episode.trajectory.actions:
            raise UserError(f"{episode.trajectory.path} has no demonstration to score predictions against")
    store, source = to_optional_path(features) or inputs.get("features"), None
    if provenance.extractor is not None:
        source = require_features(data, store, resnet, device, frame_size=provenance.extractor.reduced_size)
        provenance.check_features(data, source)
    world = create_agent(header.model, source, room_geometry).resolve_training_world(data, provenance.world)
    caveats = list_data_caveats(data, world) + provenance.list_caveats(header, world)
    room_geometry = get_room_geometry(world)
    episodes = {name: drop_failed_replays(data, name, source, caveats) for name in split_names}
    builder = ExampleBuilder(header.vocabulary, header.model, source, room_geometry)
    examples = {
        name: list(map(builder.build_scoring_example, builder.preload_episodes(episodes[name])))
        for name in split_names
    }

    paths = {"run": run, "data": data.root, "splits": data.split_file, "features": store}
    record: dict[str, Any] = {name: path and path.resolve() for name, path in paths.items()}
    record |= {"split": split_names, "checkpoint": checkpoint, "room_geometry": room_geometry}
    fingerprint = fingerprint_examples(episodes, header.model, source, room_geometry)
    fingerprint["weights"] = weights_hash
    with open_run_directory(
        "evaluate",
        to_optional_path(out),
        record,
        inputs=fingerprint,
        mode="overwrite" if overwrite else "repeat",
    ) as output_directory:
        metrics: dict[str, Any] = {}
        lines, action_names = [], list(header.vocabulary.action_ids)
        for name in split_names:
            predictions = predict(agent, examples[name])
            metrics[get_metrics_key(name)] = score_predictions(examples[name], predictions)
            for episode, example, action_ids in zip(episodes[name], examples[name], predictions, strict=True):
                actions, predicted_actions = (
                    [action_names[index] for index in ids] for ids in (example.labels, action_ids)
                )
                lines.append(
                    {"id": episode.id, "split": name, "actions": actions, "predicted": predicted_actions}
                )
        write_bytes(output_directory / PREDICTIONS, msgspec.json.Encoder().encode_lines(lines))
        metrics |= {"step": header.progress.step, "features": source and str(source.extractor)}
        metrics |= {"room_geometry": room_geometry}
        metrics |= {"alignment": provenance.describe_alignment(), "caveats": caveats}
        write_metrics(output_directory, metrics)
    return metrics | {"run": output_directory}
