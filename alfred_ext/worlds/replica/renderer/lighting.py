"""Shadow maps and the reflection probe of a room."""

from functools import cache
from typing import NamedTuple

import numpy as np
from boltons.cacheutils import LRU

from alfred_ext.worlds.replica.geometry import Float32Array, FloatArray
from alfred_ext.worlds.replica.renderer.meshes import Int32Array, MeshLibrary
from alfred_ext.worlds.replica.renderer.rasterizer import (
    BACKGROUND,
    CASTS_SHADOW,
    OPAQUE,
    create_projection,
    rasterize,
)
from alfred_ext.worlds.replica.renderer.shader import (
    DIRECTIONAL_LIGHT,
    LIGHT_TYPE,
    PROBE_LEVEL_COUNT,
    PROBE_SIDE,
    Lighting,
    MaterialLibrary,
    shade_pixels,
)
from alfred_ext.worlds.replica.rooms import Environment

_CUBE_SHADOW_RESOLUTION, _DIRECTIONAL_SHADOW_RESOLUTION, _PROBE_FACE_RESOLUTION = 256, 768, 24
_DIRECTIONAL_LIGHT_DISTANCE = 50.0
"""A directional light's shadow map is a narrow perspective view from this distance in metres."""
_SHADOW_NEAR_PLANE, _PROBE_NEAR_PLANE = np.array([0, 0, 1 / 0.1]), np.array([0, 0, 1 / 0.3])
_CACHED_LIGHTING_COUNT = 16

_static_lighting_cache: LRU = LRU(_CACHED_LIGHTING_COUNT)


class DrawList(NamedTuple):
    matrices: FloatArray
    """[draws, 4, 4] from each mesh to the room."""
    draws: Int32Array
    """[draws, 4], with the columns that `rasterizer` names."""

    def select_draws(self, mask: np.ndarray) -> "DrawList":
        return DrawList(self.matrices[mask], self.draws[mask])


def compute_lighting(
    meshes: MeshLibrary,
    materials: MaterialLibrary,
    environment: Environment,
    draw_list: DrawList,
    is_static: np.ndarray,
    light_rows: FloatArray,
) -> Lighting:
    """Add the dynamic draws' shadows to the cached shadows and reflections of the `is_static` draws."""
    static_draw_list = draw_list.select_draws(is_static)
    key = (
        environment,
        light_rows.tobytes(),
        static_draw_list.matrices.tobytes(),
        static_draw_list.draws.tobytes(),
    )
    if (lighting := _static_lighting_cache.get(key)) is None:
        lighting = _create_lighting(environment, light_rows)
        _draw_shadows(meshes, static_draw_list, lighting)
        probe = _draw_probe(meshes, materials, static_draw_list, lighting)
        lighting = _static_lighting_cache[key] = lighting._replace(probe=probe)
    lighting = lighting._replace(shadow_maps=lighting.shadow_maps.copy())
    _draw_shadows(meshes, draw_list.select_draws(~is_static), lighting)
    return lighting


def _create_lighting(environment: Environment, rows: FloatArray) -> Lighting:
    """Create a `Lighting` with empty shadow maps, and a probe filled with the ambient colour."""
    lights, texel_count = np.zeros(len(rows), LIGHT_TYPE), 0
    lights["type"], lights["position"], lights["direction"] = rows[:, 0], rows[:, 1:4], rows[:, 4:7]
    lights["color"] = rows[:, 7:10]
    lights["range"], lights["cone_tangent"], lights["shadow_strength"] = rows[:, 10:].T
    low, high = environment.bounds
    for light in lights:
        if not light["shadow_strength"]:
            continue
        side, face_count, focal_length = _CUBE_SHADOW_RESOLUTION, 6, 0.5
        if light["type"] == DIRECTIONAL_LIGHT:
            side, face_count, forward = _DIRECTIONAL_SHADOW_RESOLUTION, 1, light["direction"].astype(float)
            right = np.cross(np.eye(3)[abs(forward).argmin()], forward)
            right /= np.linalg.norm(right)
            axes = np.column_stack([right, np.cross(forward, right), forward])
            focal_length = _DIRECTIONAL_LIGHT_DISTANCE / (1.1 * ((high - low) @ abs(axes[:, :2])).max())
            light["position"] = (low + high) / 2 - _DIRECTIONAL_LIGHT_DISTANCE * forward
            light["shadow_projection"] = create_projection(
                light["position"].astype(float), axes, focal_length, side
            )
        light["shadow_offset"], light["shadow_side"] = texel_count, side
        light["shadow_texel_angle"] = 1 / (focal_length * side)
        texel_count += face_count * side**2
    probe = _pack_colors(np.tile(255 * environment.ambient[1], (PROBE_LEVEL_COUNT * PROBE_SIDE**2, 1)))
    ambient, probe_box = environment.ambient.astype(np.float32), environment.probe_box.astype(np.float32)
    return Lighting(lights, np.zeros(texel_count, np.float32), ambient, probe, probe_box)


def _create_cube_projections(centre: np.ndarray, side: int) -> FloatArray:
    """Return [6, 3, 4]. The face along axis k has axis k + 1 in its columns and axis k + 2 in its rows."""
    projections = np.zeros((6, 3, 4))
    for face, projection in enumerate(projections):
        axis, sign = face // 2, -1 if face % 2 else 1
        projection[0, (axis + 1) % 3] = projection[1, (axis + 2) % 3] = side / 2
        projection[:, axis] = sign * (side - 1) / 2, sign * (side - 1) / 2, sign
    projections[:, :, 3] = projections[:, :, :3] @ -centre
    return projections


def _draw_shadows(meshes: MeshLibrary, draw_list: DrawList, lighting: Lighting) -> None:
    for light in lighting.lights[lighting.lights["shadow_strength"] > 0]:
        side = int(light["shadow_side"])
        if light["type"] == DIRECTIONAL_LIGHT:
            projections = light["shadow_projection"].astype(float)[None]
        else:
            projections = _create_cube_projections(light["position"], side)
        faces = lighting.shadow_maps[light["shadow_offset"] :][: len(projections) * side**2]
        unused_ids = np.empty((side, side), np.int32)
        for projection, face in zip(projections, faces.reshape(-1, side, side), strict=True):
            rasterize(meshes, *draw_list, CASTS_SHADOW, projection, _SHADOW_NEAR_PLANE, face, unused_ids)


def _draw_probe(
    meshes: MeshLibrary, materials: MaterialLibrary, draw_list: DrawList, lighting: Lighting
) -> np.ndarray:
    side, centre = _PROBE_FACE_RESOLUTION, lighting.probe_box[0].astype(float)
    images, pixels = np.empty((6, side, side, 3), np.uint8), np.arange(side**2, dtype=np.int32)
    for projection, image in zip(_create_cube_projections(centre, side), images, strict=True):
        buffers = np.zeros((side, side), np.float32), np.full((side, side), BACKGROUND, np.int32)
        rasterize(meshes, *draw_list, OPAQUE, projection, _PROBE_NEAR_PLANE, *buffers)
        rays = np.ascontiguousarray(np.linalg.inv(projection[:, :3]))
        shade_pixels(meshes, materials, *draw_list, lighting, centre, rays, *buffers, pixels, image, False)
    resampling_weights, blur_weights = _compute_probe_filters()
    unblurred_texels = resampling_weights @ images.reshape(-1, 3).astype(np.float32)
    return _pack_colors(np.concatenate([unblurred_texels, blur_weights @ unblurred_texels]))


@cache
def _compute_probe_filters() -> tuple[Float32Array, Float32Array]:
    """Return the weights from cube pixels to the first octahedral map, and from it to the blurred maps."""
    u, v = (coordinates.ravel() for coordinates in np.meshgrid(*[np.linspace(-1, 1, PROBE_SIDE)] * 2))
    y = abs(u) + abs(v) - 1
    x, z = np.where(y < 0, (u, v), (np.copysign(1 - abs(v), u), np.copysign(1 - abs(u), v)))
    directions = np.column_stack([x, y, z])
    rows, columns = np.indices((_PROBE_FACE_RESOLUTION,) * 2).reshape(2, -1)
    rays = np.linalg.inv(_create_cube_projections(np.zeros(3), _PROBE_FACE_RESOLUTION)[:, :, :3])
    cube_directions = (np.column_stack([columns, rows, np.ones_like(rows)]) @ rays.mT).reshape(-1, 3)

    def compute_weights(sources: FloatArray, angle: float) -> Float32Array:
        targets, sources = (
            rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (directions, sources)
        )
        weights = np.exp(np.maximum((targets @ sources.T - 1).astype(np.float32) / np.float32(angle**2), -30))
        return weights / weights.sum(1, keepdims=True)

    angles = np.geomspace(0.06, 0.9, PROBE_LEVEL_COUNT - 1)
    return compute_weights(cube_directions, 0.04), np.concatenate(
        [compute_weights(directions, angle) for angle in angles]
    )


def _pack_colors(colors: np.ndarray) -> np.ndarray:
    return np.pad(colors.round().clip(0, 255).astype(np.uint8), ((0, 0), (0, 1))).view(np.uint32).ravel()
