"""`alfred-ext import`: conversion of a checkpoint of the official ALFRED code to a run directory."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec import Struct, field

from alfred_ext.agents.examples import AGENT_ACTIONS, get_observation_shapes
from alfred_ext.agents.provenance import AlignmentUse, Provenance
from alfred_ext.agents.trained_runs import hash_weights
from alfred_ext.core.config import convert_settings
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, read_pickle, to_optional_path
from alfred_ext.core.run_directory import check_run_directory, open_run_directory, write_metrics
from alfred_ext.perception.extractor import FEAT_CONV
from seq2seq.checkpoint import BEST_CHECKPOINT_FILE, Checkpoint, create_checkpoint, save_checkpoint
from seq2seq.settings import ModelSettings, TrainingSettings
from seq2seq.vocabulary import SPECIAL_WORDS, Vocabulary

_DESCRIPTION = "a checkpoint of the official seq2seq_im_mask model"
_MARKERS = ("<<pad>>", "<<seg>>")
_MODULES = {
    "enc_att.scorer": "language_encoder.pool",
    "dec.h_tm1_fc": "query",
    "dec.vis_encoder.conv1": "encoders.features.pointwise.0",
    "dec.vis_encoder.bn1": "encoders.features.pointwise.1",
    "dec.vis_encoder.conv2": "encoders.features.pointwise.3",
    "dec.vis_encoder.bn2": "encoders.features.pointwise.4",
    "dec.vis_encoder.fc": "encoders.features.output",
    "dec.actor": "action_head",
    "dec.progress": "monitors.time",
    "dec.subgoal": "monitors.segments",
    "dec.mask_dec.d1": "mask_decoder.input",
    "dec.mask_dec.dconv3": "mask_decoder.convolutions.0",
    "dec.mask_dec.dconv2": "mask_decoder.convolutions.1",
    "dec.mask_dec.dconv1": "mask_decoder.convolutions.2",
    "dec.mask_dec.bn2": "mask_decoder.norms.0",
    "dec.mask_dec.bn1": "mask_decoder.norms.1",
}
_READOUT_LAYERS = ("action_head", "monitors.time", "monitors.segments", "mask_decoder.input")


class _Attributes:
    """A substitute for the pickled classes, which keeps only their attributes."""


class _Words(Struct):
    words: list[str] = field(name="_index2word")


class _Vocabularies(Struct):
    word: _Words
    action_low: _Words


class _Arguments(Struct):
    demb: int
    dhid: int
    dframe: int
    pm_aux_loss_wt: float = 0.0
    subgoal_aux_loss_wt: float = 0.0
    vis_dropout: float = 0.3
    hstate_dropout: float = 0.3
    lang_dropout: float = 0.0
    batch: int = 8
    epoch: int = 20
    lr: float = 1e-4
    decay_epoch: int = 10
    zero_goal: bool = False
    zero_instr: bool = False
    use_templated_goals: bool = False


class _OfficialCheckpoint(Struct):
    model: dict[str, Any]
    args: _Arguments
    vocab: _Vocabularies


def import_checkpoint(
    file: PathLike, *, out: PathLike | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Convert a `.pth` file of the official code, as `alfred-ext import` does. No pickled code is run.

    Return the content of `metrics.json`, with the run directory under the key `run`.
    """
    file, out = Path(file), to_optional_path(out)
    record: dict[str, Any] = {"file": file.resolve()}
    check_run_directory("import", out, record, mode="overwrite" if overwrite else "repeat")
    header, agent, _ = _convert_checkpoint(_read_checkpoint(file), file)
    record |= {"model": header.model, "training": header.training}
    with open_run_directory(
        "import",
        out,
        record,
        inputs=hash_weights(file.parent, file.name),
        mode="overwrite" if overwrite else "repeat",
    ) as run_directory:
        save_checkpoint(run_directory / BEST_CHECKPOINT_FILE, header, agent)
        metrics: dict[str, Any] = {
            "parameters": sum(parameter.numel() for parameter in agent.parameters()),
            "words": len(header.vocabulary.words),
            "alignment": Provenance.from_header(header).describe_alignment(),
            "caveats": [],
        }
        write_metrics(run_directory, metrics)
    return metrics | {"run": run_directory}


def _read_checkpoint(file: Path) -> _OfficialCheckpoint:
    classes = [(_Attributes, "argparse.Namespace"), (_Attributes, "vocab.vocab.Vocab")]
    pickled_checkpoint = read_pickle(file, "the checkpoint", "tensors, arguments and vocabularies", classes)
    try:
        return msgspec.convert(pickled_checkpoint, _OfficialCheckpoint, from_attributes=True)
    except msgspec.ValidationError as error:
        raise UserError(f"{file}: not {_DESCRIPTION}: {error}") from error


def _convert_checkpoint(official_checkpoint: _OfficialCheckpoint, file: Path) -> Checkpoint:
    args, words, actions = (
        official_checkpoint.args,
        official_checkpoint.vocab.word.words,
        official_checkpoint.vocab.action_low.words,
    )
    if args.zero_goal or args.zero_instr:
        raise UserError(f"{file}: it was trained with --zero_goal or --zero_instr, which are not supported")
    if unknown_actions := set(actions) - {*_MARKERS, *(action.name for action in AGENT_ACTIONS)}:
        raise UserError(
            f"{file}: not {_DESCRIPTION}: {min(unknown_actions)!r} is not one of ALFRED's actions"
        )
    model, training = _convert_settings(args, file)
    regular_words = [word for word in words if word not in (*SPECIAL_WORDS, *_MARKERS)]
    vocabulary = Vocabulary([*SPECIAL_WORDS, *regular_words], list(AGENT_ACTIONS), tokenizer="revtok")
    provenance = Provenance(
        extractor=FEAT_CONV,
        alignment=AlignmentUse(gold_subgoals=True) if model.pm == "subgoal" else None,
        version=version("alfred-ext"),
    )
    checkpoint = create_checkpoint(
        vocabulary, get_observation_shapes(model, FEAT_CONV), model, training, msgspec.to_builtins(provenance)
    )
    try:
        checkpoint.agent.load_state_dict(_convert_weights(official_checkpoint, vocabulary, model))
    except KeyError as error:
        raise UserError(f"{file}: not {_DESCRIPTION}: it has no {error}") from error
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{file}: not {_DESCRIPTION}: {str(error).splitlines()[-1].strip()[:200]}") from error
    if not all(tensor.isfinite().all() for tensor in checkpoint.agent.state_dict().values()):
        raise UserError(f"{file}: its weights are not all finite")
    if args.use_templated_goals:
        log_message(f"{file} was trained on templated goals. It will receive ALFRED's annotated goals.")
    return checkpoint


def _convert_settings(args: _Arguments, file: Path) -> tuple[ModelSettings, TrainingSettings]:
    model = {
        "pm": "subgoal" if args.subgoal_aux_loss_wt > 0 else "time" if args.pm_aux_loss_wt > 0 else "none",
        "embedding_size": args.demb,
        "encoder_size": args.dhid,
        "vision_size": args.dframe,
        "frame_dropout": args.vis_dropout,
        "state_dropout": args.hstate_dropout,
        "language_dropout": args.lang_dropout,
    }
    training = {
        "batch_size": args.batch,
        "epochs": args.epoch,
        "rate": args.lr,
        "decay_epochs": args.decay_epoch,
    }
    if (weight := max(args.pm_aux_loss_wt, args.subgoal_aux_loss_wt)) > 0:
        training["monitor_weight"] = weight
    return convert_settings(ModelSettings, model, str(file)), convert_settings(
        TrainingSettings, training, str(file)
    )


def _convert_weights(
    official_checkpoint: _OfficialCheckpoint, vocabulary: Vocabulary, model: ModelSettings
) -> dict[str, torch.Tensor]:
    """Convert the tensors to `BaselineModel`'s names and layout. Unknown layers keep their names."""
    remaining_tensors, size = dict(official_checkpoint.model), model.decoder_size
    del remaining_tensors["dec.emb.weight"]  # This tensor duplicates the action embedding.
    # The official decoder's input has the frame before the attention context, and this one's has it after.
    frame, context, action = remaining_tensors.pop("dec.cell.weight_ih").split(
        [model.vision_size, size, model.embedding_size], 1
    )
    words, actions = remaining_tensors.pop("emb_word.weight"), remaining_tensors.pop("emb_action_low.weight")
    weights = {
        "language_encoder.embedding.weight": _reorder_rows(
            words, official_checkpoint.vocab.word, vocabulary.words
        ),
        "action_embedding.weight": _reorder_rows(
            actions, official_checkpoint.vocab.action_low, [*vocabulary.action_ids]
        ),
        "start_embedding": remaining_tensors.pop("dec.go")[None],
        "input_projection.weight": torch.cat([frame, action], 1),
        "input_projection.bias": remaining_tensors.pop("dec.cell.bias_ih")
        + remaining_tensors.pop("dec.cell.bias_hh"),
        "context_projection.weight": context,
        "hidden_projection.weight": remaining_tensors.pop("dec.cell.weight_hh"),
    }
    for name, tensor in remaining_tensors.items():
        module, _, leaf = name.rpartition(".")
        if module == "dec.subgoal" and model.pm == "time":
            continue
        module = _MODULES.get(module, module)
        if module == "enc":
            module = f"language_encoder.{'backward' if leaf.endswith('_reverse') else 'forward'}_lstm"
        elif leaf == "weight" and module in _READOUT_LAYERS:
            hidden, frame, context, action = tensor.split(
                [size, model.vision_size, size, model.embedding_size], 1
            )
            tensor = torch.cat([hidden, context, frame, action], 1)
        elif module.startswith("encoders.") and tensor.ndim == 4:
            tensor = tensor.flatten(1)
        weights[f"{module}.{leaf.removesuffix('_reverse')}"] = tensor
    return weights


def _reorder_rows(embedding: torch.Tensor, source: _Words, names: Sequence[str]) -> torch.Tensor:
    """Return the row of each of `names`. A missing row is the mean, so that action never scores highest."""
    rows = dict(zip(source.words, embedding, strict=True))
    mean = torch.stack([rows[name] for name in names if name in rows]).mean(0)
    return torch.stack([rows.get(name, mean) for name in names])
