"""The instance, depth and RGB images of a draw list from one camera at one size."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from alfred_ext.worlds.replica.geometry import (
    FOCAL_LENGTH,
    Float32Array,
    FloatArray,
    create_matrix,
    transform_points,
)
from alfred_ext.worlds.replica.kernels import compile_kernel
from alfred_ext.worlds.replica.renderer.lighting import DrawList
from alfred_ext.worlds.replica.renderer.meshes import Int32Array, MeshLibrary
from alfred_ext.worlds.replica.renderer.rasterizer import (
    BACKGROUND,
    FLAGS,
    INSTANCE,
    LABEL,
    MATERIAL,
    MESH,
    MOVABLE,
    OPAQUE,
    TRANSPARENT,
    TRIANGLE_BITS,
    create_projection,
    rasterize,
)
from alfred_ext.worlds.replica.renderer.shader import MIRROR_MODE, Lighting, MaterialLibrary, shade_pixels

Buffers = tuple[Float32Array, Int32Array]
"""Inverse depths and triangle ids."""

_BORDER_GRADIENT = 1e6
MAX_DEPTH = 20.0
"""The depth of a pixel that shows no surface."""
NEAR_PLANE = np.array([0, 0, 1 / 0.1])
_MIRROR_CLEARANCE = 0.998
"""Scales the near plane to clip geometry in a mirror's own plane from its reflection."""


class Frame:
    """As in AI2-THOR, glass appears in the instance image and not in the depth image."""

    def __init__(self, meshes: MeshLibrary, draw_list: DrawList, camera: FloatArray, size: int) -> None:
        self._meshes, self._draw_list, self._eye = meshes, draw_list, camera[:3, 3].copy()
        self._projection = create_projection(self._eye, camera[:3, :3], FOCAL_LENGTH, size)
        self._opaque = (
            np.full((size, size), 1 / MAX_DEPTH, np.float32),
            np.full((size, size), BACKGROUND, np.int32),
        )
        rasterize(meshes, *draw_list, OPAQUE, self._projection, NEAR_PLANE, *self._opaque)

    def _draw_over_opaque(self, flag: int) -> Buffers:
        if not np.count_nonzero(self._draw_list.draws[:, FLAGS] & flag):
            return self._opaque
        buffers = self._opaque[0].copy(), self._opaque[1].copy()
        rasterize(self._meshes, *self._draw_list, flag, self._projection, NEAR_PLANE, *buffers)
        return buffers

    @cached_property
    def instances(self) -> Int32Array:
        return _lookup_instances(self._draw_over_opaque(LABEL)[1], self._opaque[1], self._draw_list.draws)

    @cached_property
    def depths(self) -> Float32Array:
        return np.reciprocal(self._opaque[0])

    def shade_image(self, materials: MaterialLibrary, lighting: Lighting) -> NDArray[np.uint8]:
        size, (_, opaque_ids) = len(self._opaque[0]), self._opaque
        image = np.empty((size, size, 3), np.uint8)
        scene = (self._meshes, materials, *self._draw_list, lighting)

        def shade_masked_pixels(
            eye: FloatArray, projection: FloatArray, buffers: Buffers, mask: np.ndarray, is_blended: bool
        ) -> None:
            rays = np.ascontiguousarray(np.linalg.inv(projection[:, :3]))
            pixels = np.flatnonzero(mask).astype(np.int32)
            shade_pixels(*scene, eye, rays, *buffers, pixels, image, is_blended)

        is_direct = np.ones((size, size), bool)
        modes = materials.materials["mode"][self._draw_list.draws[:, MATERIAL]]
        for draw in np.flatnonzero(modes == MIRROR_MODE).tolist():
            if (is_mirror := opaque_ids >> TRIANGLE_BITS == draw).any():
                shade_masked_pixels(*self._draw_reflection(draw, is_mirror), is_mirror, False)
                is_direct &= ~is_mirror
        shade_masked_pixels(self._eye, self._projection, self._opaque, is_direct, False)
        if (transparent_layer := self._draw_over_opaque(TRANSPARENT)) is not self._opaque:
            shade_masked_pixels(
                self._eye, self._projection, transparent_layer, transparent_layer[1] != opaque_ids, True
            )
        return image

    def _draw_reflection(self, draw: int, is_mirror: np.ndarray) -> tuple[FloatArray, FloatArray, Buffers]:
        """Return the eye, projection and buffers of the camera reflected in the planar mirror `draw`."""
        meshes, mesh = self._meshes, self._draw_list.draws[draw, MESH]
        triangle = np.bincount(self._opaque[1][is_mirror] - (draw << TRIANGLE_BITS)).argmax()
        triangle += meshes.cluster_ranges[meshes.mesh_ranges[mesh, 0], 2]
        a, b, c = transform_points(
            self._draw_list.matrices[draw], meshes.positions[meshes.triangles[triangle]]
        )
        normal = np.cross(b - a, c - a)
        normal /= np.linalg.norm(normal)
        reflection = create_matrix(2 * (normal @ a) * normal, np.eye(3) - 2 * np.outer(normal, normal))
        near_plane = (
            _MIRROR_CLEARANCE * normal @ np.linalg.inv(self._projection[:, :3]) / (normal @ (a - self._eye))
        )
        # Pixels outside the mirror start as occluded, so that geometry outside it is culled.
        inverse_depths = np.where(is_mirror, np.float32(1 / MAX_DEPTH), np.float32(1e9))
        buffers = inverse_depths, np.full(is_mirror.shape, BACKGROUND, np.int32)
        projection = self._projection @ reflection
        rasterize(meshes, *self._draw_list, OPAQUE, projection, near_plane, *buffers)
        return transform_points(reflection, self._eye[None])[0], projection, buffers


@compile_kernel
def _lookup_instances(front_ids: Int32Array, opaque_ids: Int32Array, draws: Int32Array) -> Int32Array:
    instances, flat_opaque_ids = np.empty(front_ids.size, np.int32), opaque_ids.reshape(-1)
    previous_draws, instance = (np.int32(BACKGROUND), np.int32(BACKGROUND)), np.int32(0)
    for index, front_id in enumerate(front_ids.reshape(-1)):
        draw = np.int32(front_id >> TRIANGLE_BITS)
        opaque_draw = np.int32(flat_opaque_ids[index] >> TRIANGLE_BITS)
        if (draw, opaque_draw) != previous_draws:
            is_label_hidden = (
                opaque_draw != BACKGROUND
                and draws[draw, FLAGS] == LABEL
                and draws[opaque_draw, FLAGS] & MOVABLE
            )
            instance = (
                draws[opaque_draw if is_label_hidden else draw, INSTANCE]
                if draw != BACKGROUND
                else np.int32(0)
            )
            previous_draws = draw, opaque_draw
        instances[index] = instance
    return instances.reshape(front_ids.shape)


@compile_kernel
def shade_flat(
    instances: NDArray[np.int32], depths: Float32Array, axes: FloatArray, colors: NDArray[np.uint8]
) -> NDArray[np.uint8]:
    """Return the box geometry's RGB image: each instance's colour, lit by normals from the depth gradient."""
    size = len(instances)
    focal_pixels, centre = FOCAL_LENGTH * size, (size - 1) / 2
    light = np.array([0.35, 0.85, 0.2]) @ axes
    image = np.empty((size, size, 3), np.uint8)
    for row in range(size):
        for column in range(size):
            # Inverse depth is linear on a plane, and its coefficients are the plane's normal.
            inverse_depth = 1 / depths[row, column]
            left_gradient = inverse_depth - 1 / depths[row, column - 1] if column else _BORDER_GRADIENT
            right_gradient = (
                1 / depths[row, column + 1] - inverse_depth if column + 1 < size else _BORDER_GRADIENT
            )
            upper_gradient = inverse_depth - 1 / depths[row - 1, column] if row else _BORDER_GRADIENT
            lower_gradient = (
                1 / depths[row + 1, column] - inverse_depth if row + 1 < size else _BORDER_GRADIENT
            )
            du, dv = min(max(left_gradient, -9), 9), min(max(upper_gradient, -9), 9)
            du, dv = (
                (du if abs(du) < abs(right_gradient) else right_gradient),
                (dv if abs(dv) < abs(lower_gradient) else lower_gradient),
            )
            x, y, z = (
                -du * focal_pixels,
                dv * focal_pixels,
                du * (column - centre) + dv * (row - centre) - inverse_depth,
            )
            cosine = (x * light[0] + y * light[1] + z * light[2]) / np.sqrt(x * x + y * y + z * z)
            instance = instances[row, column]
            is_outline = (
                instance != instances[max(row - 1, 0), column]
                or instance != instances[row, max(column - 1, 0)]
            )
            brightness = (0.74 + 0.27 * cosine) * (0.7 if is_outline else 1)
            for channel in range(3):
                image[row, column, channel] = colors[instance, channel] * brightness
    return image
