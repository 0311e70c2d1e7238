"""Select the model of each item and faucet by comparing silhouettes with the masks of training episodes.

Between 1.0.1 and ALFRED's version, some models were replaced, and others changed pivot or size. If a model
does not match its object's masks, search the models of its type and their similarity transforms.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

import msgspec
import numpy as np

from alfred_ext.core.console import show_progress
from alfred_ext.data.masks import FRAME_SIZE, decode_mask
from alfred_ext.worlds.replica.geometry import (
    FOCAL_LENGTH,
    FloatArray,
    compute_bounds,
    create_matrix,
    create_rotation,
    transform_points,
)
from alfred_ext.worlds.replica.renderer.frame import NEAR_PLANE
from alfred_ext.worlds.replica.renderer.meshes import MeshLibrary
from alfred_ext.worlds.replica.renderer.rasterizer import (
    BACKGROUND,
    LABEL,
    OPAQUE,
    create_projection,
    rasterize,
)
from alfred_ext.worlds.replica.rooms import OPEN, Model, Placement, Room, Shape
from alfred_ext.worlds.replica.scene_import.room_metadata import TOPPLING_TYPES, RecordedMask, RoomMetadata

_WINDOW_SCALE, _WINDOW_MARGIN = 1.6, 20
_SUFFICIENT_IOU = 0.9
_MIN_GAIN = 0.04
"""The mean IoU gain that a new transform must reach. A model from another room must reach twice this."""
_SCREENING_VIEW_COUNT, _TOP_CANDIDATE_COUNT = 3, 3
_STEP_SIZES = (0.02, 0.01, 0.005, 0.0025)
"""The search steps in metres. Those of the log scale and the yaw are `_SCALE_STEP_RATIO` times larger."""
_SCALE_STEP_RATIO = 6
_MIN_STEP_GAIN = 0.003
_MAX_MOVE_COUNT = 12
_RENAMED_TYPES = {"ToiletPaperRoll": "ToiletPaper"}
_OVERLAP_EXPONENT = 0.3
"""The exponent of the IoU. Items have two resting poses, so the fitted pose should overlap many masks."""
_REPLACED_FRACTION = 0.6
"""If this fraction of a type's objects with masks needs a correction, apply one to those without masks."""


class _MaskView:
    """A window around one mask, with the depth of the room's other furniture as seen from its camera."""

    def __init__(self, room: Room, name: str, mask: RecordedMask, meshes: MeshLibrary) -> None:
        self._meshes, self._pose, pixels = meshes, mask.pose, decode_mask(mask.runs)
        coordinates = np.argwhere(pixels)
        side = min(int(_WINDOW_SCALE * np.ptp(coordinates, axis=0).max()) + _WINDOW_MARGIN, FRAME_SIZE)
        top, left = np.clip((coordinates.min(0) + coordinates.max(0) - side) // 2, 0, FRAME_SIZE - side)
        self._mask = pixels[top : top + side, left : left + side]
        self._projection = create_projection(
            mask.camera[:3, 3], mask.camera[:3, :3], FOCAL_LENGTH, FRAME_SIZE
        )
        self._projection[:2] -= np.outer((left, top), self._projection[2])
        self._inverse_depths = np.zeros((side, side), np.float32)
        shapes = [room.posed_structure] + [
            placement.posed_shapes.get(OPEN * (placement.name in mask.open_ids), placement.posed_shapes[0])
            for placement in room.furniture
            if placement.name != name
        ]
        matrices = np.concatenate([shape.draw_matrices for shape in shapes])
        draws = np.concatenate([shape.local.draws for shape in shapes])
        self._rasterize_mask(matrices, draws, OPAQUE, self._inverse_depths)

    def measure_iou(self, shape: Shape, correction: FloatArray) -> float:
        """Return the IoU of the mask and `shape`, which `correction` maps to the recorded object's frame."""
        matrices = self._pose @ correction @ shape.draw_matrices
        rendered_mask = self._rasterize_mask(
            matrices, shape.draws, OPAQUE | LABEL, self._inverse_depths.copy()
        )
        return np.count_nonzero(rendered_mask & self._mask) / np.count_nonzero(rendered_mask | self._mask)

    def _rasterize_mask(
        self, matrices: FloatArray, draws: np.ndarray, flags: int, inverse_depths: np.ndarray
    ) -> np.ndarray:
        triangle_ids = np.full(inverse_depths.shape, BACKGROUND, np.int32)
        rasterize(
            self._meshes, matrices, draws, flags, self._projection, NEAR_PLANE, inverse_depths, triangle_ids
        )
        return triangle_ids != BACKGROUND


class _ModelFit(NamedTuple):
    score: float
    source: Model
    correction: FloatArray
    """[4, 4] from the source model's frame to that of ALFRED's object."""
    is_resting_pose: bool = False
    """Whether `correction` is the item's resting pose after scene restoration, rather than a model change."""


def fit_models(
    rooms: Mapping[int, Room],
    metadata: Mapping[int, RoomMetadata],
    inactive_items: Iterable[Placement],
    meshes: MeshLibrary,
) -> None:
    """Update the rooms' faucets, items and `item_models`. `inactive_items` adds candidate models."""
    library: dict[str, dict[bytes, Model]] = defaultdict(dict)
    for placement in (
        *(placement for room in rooms.values() for placement in _list_fittable_objects(room)),
        *inactive_items,
    ):
        if len(placement.model.shapes[0].draws):
            library[placement.type].setdefault(_get_model_key(placement.model), placement.model)
    fits: dict[str, list[tuple[Model | None, _ModelFit | None]]] = defaultdict(list)
    unfitted_items: list[Placement] = []
    base_model: Model | None
    fit: _ModelFit | None
    with show_progress("Matching models to masks", len(rooms)) as advance:
        for room_number, room in rooms.items():
            fits_by_model: dict[Model, _ModelFit | None] = {}
            for name, masks in sorted(metadata[room_number].masks.items()):
                object_type = name.replace("|", "_").partition("_")[0]
                room_models = [
                    placement.model
                    for placement in _list_fittable_objects(room)
                    if name == placement.name
                    or ("|" not in name and object_type in _list_type_names(placement))
                ]
                views = [_MaskView(room, name, mask, meshes) for mask in masks]
                if object_type in TOPPLING_TYPES and room_models:
                    base_model, fit = room_models[0], _fit_resting_pose(views, room_models[0])
                else:
                    base_model, fit = _choose_model(views, room_models, list(library[object_type].values()))
                fits[object_type].append((base_model, fit))
                if model := _apply_fit(fit) if fit else base_model:
                    _assign_model(room, name, model)
                if base_model:
                    fits_by_model.setdefault(base_model, fit)
            for item in room.items:
                if fit := fits_by_model.get(item.model):
                    _replace_model(item, fit)
                elif item.model not in fits_by_model:
                    unfitted_items.append(item)
            advance(1)
    for item in unfitted_items:
        if fit := _predict_fit(item.model, fits[item.type]):
            _replace_model(item, fit)


def _list_fittable_objects(room: Room) -> list[Placement]:
    return room.items + [placement for placement in room.furniture if placement.type == "Faucet"]


def _list_type_names(item: Placement) -> tuple[str, str]:
    return item.type, _RENAMED_TYPES.get(item.type, item.type)


def _get_model_key(model: Model) -> bytes:
    shape = model.shapes[0]
    return shape.draws.tobytes() + (shape.draw_matrices.round(3) + 0.0).tobytes()


def _choose_model(
    views: list[_MaskView], room_models: list[Model], library: list[Model]
) -> tuple[Model | None, _ModelFit | None]:
    """Return the best of `room_models`, and the fit that replaces it, or None if no fit is better."""
    room_models = [model for model in room_models if len(model.shapes[0].draws)]
    identity_fits = [
        _ModelFit(_score_model(views, model, np.eye(4)), model, np.eye(4)) for model in room_models
    ]
    base_fit = max(identity_fits, key=lambda fit: fit.score, default=None)
    if base_fit and base_fit.score >= _SUFFICIENT_IOU:
        return base_fit.source, None
    screened_fits = [
        max(
            (
                _ModelFit(_score_model(views[:_SCREENING_VIEW_COUNT], model, correction), model, correction)
                for correction in _list_initial_transforms(model)
            ),
            key=lambda fit: fit.score,
        )
        for model in dict.fromkeys(room_models + library)
    ]
    top_candidates = (
        screened_fits[: len(room_models)]
        + sorted(screened_fits[len(room_models) :], key=lambda fit: -fit.score)[:_TOP_CANDIDATE_COUNT]
    )
    refined_fits = [_refine_fit(views, fit) for fit in top_candidates]
    refined_fits = [
        fit._replace(score=fit.score - _MIN_GAIN * (1 + (fit.source not in room_models)))
        for fit in refined_fits
    ]
    best_fit = max(refined_fits, key=lambda fit: fit.score, default=None)
    return base_fit and base_fit.source, best_fit if best_fit and (
        not base_fit or best_fit.score > base_fit.score
    ) else None


def _fit_resting_pose(views: list[_MaskView], model: Model) -> _ModelFit:
    """Fit the pose of `model`, either upright or toppled to one side about its lower edge."""
    low, high = compute_bounds(model.bounding_box[None])
    initial_transforms = [np.eye(4)]
    for roll, shift in itertools.product((90, -90), (0, 0.5, 1)):
        rotation = create_matrix(np.zeros(3), create_rotation(0, roll))
        bottom = compute_bounds((rotation @ model.bounding_box)[None])[0][1]
        initial_transforms.append(
            create_matrix((0, low[1] - bottom, np.sign(roll) * shift * (high - low)[1])) @ rotation
        )
    fits = [
        _refine_fit(views, _ModelFit(0, model, initial_transform, is_resting_pose=True))
        for initial_transform in initial_transforms
    ]
    return max(fits, key=lambda fit: fit.score)


def _score_model(views: list[_MaskView], model: Model, correction: FloatArray, exponent: float = 1) -> float:
    return fmean(
        view.measure_iou(model.shapes[model.initial_state], correction) ** exponent for view in views
    )


def _list_initial_transforms(model: Model) -> list[FloatArray]:
    """Return the transforms for four quarter turns, each with the original, centre and base pivot."""
    low, high = compute_bounds(model.bounding_box[None])
    centre = (low + high) / 2
    pivots = [np.zeros(3)]
    for pivot in (centre, centre * (1, 0, 1) + (0, low[1], 0)):
        pivots += [pivot] * bool(np.linalg.norm(pivots - pivot, axis=1).min() > _STEP_SIZES[1])
    quarter_counts = range(1 if model.slices else 4)  # The masks of round food do not determine its yaw.
    rotations = [
        create_matrix(np.zeros(3), create_rotation(90 * quarter_count).round())
        for quarter_count in quarter_counts
    ]
    return [rotation @ create_matrix(-pivot) for pivot in pivots for rotation in rotations]


def _refine_fit(views: list[_MaskView], initial_fit: _ModelFit) -> _ModelFit:
    """Run coordinate descent on the translation, and on the scale or, for a resting pose, the yaw."""
    exponent = _OVERLAP_EXPONENT if initial_fit.is_resting_pose else 1
    best_fit = initial_fit._replace(
        score=_score_model(views, initial_fit.source, initial_fit.correction, exponent)
    )
    for step in _STEP_SIZES:
        moves = [create_matrix(sign * step * axis) for axis in np.eye(3) for sign in (1, -1)]
        for delta in (_SCALE_STEP_RATIO * step, -_SCALE_STEP_RATIO * step):
            linear_transform = (
                create_rotation(np.degrees(delta))
                if initial_fit.is_resting_pose
                else np.exp(delta) * np.eye(3)
            )
            moves.append(create_matrix(np.zeros(3), linear_transform))
        for _ in range(_MAX_MOVE_COUNT):
            corrections = [move @ best_fit.correction for move in moves]
            scores = [
                _score_model(views, best_fit.source, correction, exponent) for correction in corrections
            ]
            if max(scores) < best_fit.score + _MIN_STEP_GAIN:
                break
            best_fit = best_fit._replace(score=max(scores), correction=corrections[int(np.argmax(scores))])
    return best_fit


def _predict_fit(model: Model, fits: list[tuple[Model | None, _ModelFit | None]]) -> _ModelFit | None:
    """Predict the fit of a model without masks from its fits in other rooms, or else from its type's."""
    key = _get_model_key(model)
    examples = [fit for base_model, fit in fits if base_model and _get_model_key(base_model) == key]
    examples = examples or [fit for _, fit in fits]
    corrected_fits = [fit for fit in examples if fit]
    if not corrected_fits or len(corrected_fits) < _REPLACED_FRACTION * len(examples):
        return None
    bounds = np.array(
        [np.ravel(compute_bounds((fit.correction @ fit.source.bounding_box)[None])) for fit in corrected_fits]
    )
    return corrected_fits[abs(bounds[:, None] - bounds).sum((1, 2)).argmin()]


def _assign_model(room: Room, name: str, model: Model) -> None:
    if "|" not in name:
        room.item_models[name] = model
    for index, placement in enumerate(room.furniture):
        if placement.name == name:
            room.furniture[index] = Placement(name, model, placement.pose)


def _replace_model(item: Placement, fit: _ModelFit) -> None:
    """Apply `fit` to `item`, preserving the position of the centre of its base."""
    models = item.model, _apply_fit(fit)
    (old_low, old_high), (low, high) = (
        compute_bounds((item.pose @ model.bounding_box)[None]) for model in models
    )
    shift = (old_low + old_high - low - high) / 2
    shift[1] = old_low[1] - low[1]
    item.model, item.pose = models[1], create_matrix(shift) @ item.pose


def _apply_fit(fit: _ModelFit) -> Model:
    if fit.is_resting_pose:
        return msgspec.structs.replace(fit.source, resting_pose=fit.correction)
    return _transform_model(fit.source, fit.correction)


def _transform_model(model: Model, matrix: FloatArray) -> Model:
    shapes = {
        state: Shape(
            matrix @ shape.colliders,
            transform_points(matrix, shape.visibility_points),
            matrix @ shape.receptacle_boxes,
            matrix @ shape.label_boxes,
            matrix @ shape.draw_matrices,
            shape.draws,
        )
        for state, shape in model.shapes.items()
    }
    linear_part = create_matrix(np.zeros(3), matrix[:3, :3])
    inverse_linear_part = np.linalg.inv(linear_part)
    slices = [
        Placement(
            part.name, _transform_model(part.model, linear_part), matrix @ part.pose @ inverse_linear_part
        )
        for part in model.slices
    ]
    return Model(shapes, matrix @ model.bounding_box, model.initial_state, model.is_receptacle, slices=slices)
