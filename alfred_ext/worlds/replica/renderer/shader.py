"""Deferred shading with the lighting model of Unity's standard shader in gamma space.

Pixels are shaded in chunks. Each stage is one loop over a chunk that reads and writes rows of one buffer at
constant offsets, which lets the compiler vectorize the arithmetic.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from alfred_ext.worlds.replica.geometry import Float32Array, FloatArray
from alfred_ext.worlds.replica.kernels import Index, Vector, compile_kernel, cross, dot, inline_kernel
from alfred_ext.worlds.replica.renderer.meshes import Int32Array, MeshLibrary
from alfred_ext.worlds.replica.renderer.rasterizer import BACKGROUND, MATERIAL, MESH, TRIANGLE_BITS
from alfred_ext.worlds.replica.renderer.textures import Texels, sample_texture, select_mipmap

MATERIAL_TYPE = np.dtype(
    [
        ("color", f32, 4),
        ("emission", f32, 3),
        ("metallic", f32),
        ("smoothness", f32),
        ("texture_transform", f32, 4),  # Scale in u and v, then offset.
        ("texture_offset", np.int32),
        ("texture_side", np.int32),  # 0 without a texture.
        ("is_emission_textured", np.int32),
        ("mode", np.int32),
    ]
)
OPAQUE_MODE, CUTOUT_MODE, FADE_MODE, GLASS_MODE, MIRROR_MODE = range(5)
"""The first four are Unity's `_Mode`. Glass keeps its reflections at any alpha."""
SPOT_LIGHT, DIRECTIONAL_LIGHT, POINT_LIGHT = range(3)
LIGHT_TYPE = np.dtype(
    [
        ("type", np.int32),
        ("position", f32, 3),
        ("direction", f32, 3),
        ("color", f32, 3),
        ("range", f32),
        ("cone_tangent", f32),
        ("shadow_strength", f32),
        ("shadow_offset", np.int32),
        ("shadow_side", np.int32),
        ("shadow_projection", f32, (3, 4)),  # Directional lights only. The others have cube maps.
        ("shadow_texel_angle", f32),
    ]
)
PROBE_SIDE, PROBE_LEVEL_COUNT = 32, 7


class MaterialLibrary(NamedTuple):
    materials: np.ndarray
    """A structured array of dtype `MATERIAL_TYPE`."""
    texels: Texels


class Lighting(NamedTuple):
    lights: np.ndarray
    """A structured array of dtype `LIGHT_TYPE`."""
    shadow_maps: Float32Array
    """Inverse depths. Face 2 * k + (negative side) of a cube map looks along axis k."""
    ambient: Float32Array
    """[4, 3]: the colours from below, the side and above, and the background."""
    probe: Texels
    """Octahedral environment maps in order of increasing blur."""
    probe_box: Float32Array
    """[3, 3]: the probe's position, and the corners of the box onto which it is projected."""


_CHUNK_SIZE = 256
"""The number of pixels in a chunk."""
_POSITION, _NORMAL, _VIEW, _DIFFUSE, _SPECULAR, _COLOR, _TO_LIGHT = (
    3 * _CHUNK_SIZE * row for row in range(7)
)
_ALPHA, _METALLIC, _SMOOTHNESS, _WEIGHT, _U, _V, _W, _INDEX, _OPACITY, _SAMPLES = (
    _CHUNK_SIZE * row for row in range(21, 31)
)
_BUFFER_SIZE = _SAMPLES + 4 * _CHUNK_SIZE
_MIN_MEAN_INTENSITY = 0.0005
"""A light whose mean contribution to a chunk is lower is skipped."""
_DIELECTRIC_F0 = f32(0.220916)
_ZERO, _HALF, _ONE, _TWO, _EPSILON = f32(0), f32(0.5), f32(1), f32(2), f32(1e-12)


@inline_kernel
def _load(buffer: Float32Array, index: Index) -> Vector:
    return f32(buffer[index]), f32(buffer[index + _CHUNK_SIZE]), f32(buffer[index + 2 * _CHUNK_SIZE])


@inline_kernel
def _store(buffer: Float32Array, index: Index, value: Vector) -> None:
    buffer[index], buffer[index + _CHUNK_SIZE], buffer[index + 2 * _CHUNK_SIZE] = value


@inline_kernel
def _to_vector(values: np.ndarray) -> Vector:
    return f32(values[0]), f32(values[1]), f32(values[2])


@inline_kernel
def _to_vectors(rows: np.ndarray) -> tuple[Vector, Vector, Vector]:
    return _to_vector(rows[0]), _to_vector(rows[1]), _to_vector(rows[2])


@inline_kernel
def _scale(a: Vector, factor: f32) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@inline_kernel
def _multiply(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@inline_kernel
def _add_scaled(a: Vector, b: Vector, factor: f32) -> Vector:
    return a[0] + b[0] * factor, a[1] + b[1] * factor, a[2] + b[2] * factor


@inline_kernel
def _mix(a: Vector, target: f32, fraction: f32) -> Vector:
    return _add_scaled(_scale(a, _ONE - fraction), (target, target, target), fraction)


@inline_kernel
def _normalize(a: Vector) -> Vector:
    return _scale(a, _ONE / np.sqrt(dot(a, a) + _EPSILON * _EPSILON))


@inline_kernel
def _saturate(value: f32) -> f32:
    return min(max(value, _ZERO), _ONE)


@inline_kernel
def _compute_fresnel(cosine: f32) -> f32:
    complement = _ONE - cosine
    return complement * complement * complement * complement * complement


@inline_kernel
def _transform_row(axes: tuple[Vector, Vector, Vector], rows: Float32Array, index: int) -> Vector:
    partial_sum = _add_scaled(_scale(axes[0], rows[index, 0]), axes[1], rows[index, 1])
    return _add_scaled(partial_sum, axes[2], rows[index, 2])


@inline_kernel
def _get_column(matrices: FloatArray, index: int, column: int) -> Vector:
    return f32(matrices[index, 0, column]), f32(matrices[index, 1, column]), f32(matrices[index, 2, column])


@compile_kernel
def _sample_surfaces(
    buffer: Float32Array,
    library: MeshLibrary,
    material_library: MaterialLibrary,
    matrices: FloatArray,
    draws: Int32Array,
    triangle_ids: Int32Array,
    pixel_angle: f32,
) -> None:
    """Fill in each pixel's normal and material. On entry `_W` holds its depth."""
    positions, attributes, triangles = library.positions, library.attributes, library.triangles
    texels, end = material_library.texels, 0
    while end < len(triangle_ids):
        start, triangle_id = end, triangle_ids[end]
        while end < len(triangle_ids) and triangle_ids[end] == triangle_id:
            end += 1
        if triangle_id == BACKGROUND:
            continue
        draw = triangle_id >> TRIANGLE_BITS
        triangle = library.cluster_ranges[library.mesh_ranges[draws[draw, MESH], 0], 2]
        triangle += triangle_id - (draw << TRIANGLE_BITS)
        a, b, c = triangles[triangle, 0], triangles[triangle, 1], triangles[triangle, 2]
        axes = _get_column(matrices, draw, 0), _get_column(matrices, draw, 1), _get_column(matrices, draw, 2)
        corner = _transform_row(axes, positions, a)
        edge_b = _add_scaled(_transform_row(axes, positions, b), corner, -_ONE)
        edge_c = _add_scaled(_transform_row(axes, positions, c), corner, -_ONE)
        corner = _add_scaled(corner, _get_column(matrices, draw, 3), _ONE)
        face = cross(edge_b, edge_c)
        inverse_area = _ONE / np.sqrt(dot(face, face) + _EPSILON * _EPSILON)
        face = _scale(face, inverse_area)
        dual_b, dual_c = _scale(cross(edge_c, face), inverse_area), _scale(cross(face, edge_b), inverse_area)
        cofactors = cross(axes[1], axes[2]), cross(axes[2], axes[0]), cross(axes[0], axes[1])
        inverse_volume = _ONE / dot(axes[0], cofactors[0])
        normal_a = _scale(_transform_row(cofactors, attributes, a), inverse_volume)
        normal_b = _add_scaled(
            _scale(_transform_row(cofactors, attributes, b), inverse_volume), normal_a, -_ONE
        )
        normal_c = _add_scaled(
            _scale(_transform_row(cofactors, attributes, c), inverse_volume), normal_a, -_ONE
        )

        material = material_library.materials[draws[draw, MATERIAL]]
        tint, emission = _to_vector(material.color), _to_vector(material.emission)
        u_scale, v_scale = material.texture_transform[0], material.texture_transform[1]
        u_a = attributes[a, 3] * u_scale + material.texture_transform[2]
        v_a = attributes[a, 4] * v_scale + material.texture_transform[3]
        u_b = (attributes[b, 3] - attributes[a, 3]) * u_scale
        u_c = (attributes[c, 3] - attributes[a, 3]) * u_scale
        v_b = (attributes[b, 4] - attributes[a, 4]) * v_scale
        v_c = (attributes[c, 4] - attributes[a, 4]) * v_scale
        texture_area_ratio = abs(u_b * v_c - u_c * v_b) * inverse_area * pixel_angle * pixel_angle
        for i in range(np.uint32(start), np.uint32(end)):
            index = np.int64(i)
            offset = _add_scaled(_load(buffer, _POSITION + index), corner, -_ONE)
            weight_b, weight_c = _saturate(dot(offset, dual_b)), _saturate(dot(offset, dual_c))
            normal = _add_scaled(_add_scaled(normal_a, normal_b, weight_b), normal_c, weight_c)
            albedo, alpha, emitted_color = tint, material.color[3], emission
            if material.texture_side:
                depth, view_cosine = buffer[_W + index], abs(dot(face, _load(buffer, _VIEW + index)))
                area = texture_area_ratio * depth * depth / (view_cosine + _EPSILON)
                texel_offset, side = select_mipmap(material.texture_offset, material.texture_side, area)
                u, v = u_a + u_b * weight_b + u_c * weight_c, v_a + v_b * weight_b + v_c * weight_c
                red, green, blue, opacity = sample_texture(texels, texel_offset, side, u, v)
                albedo, alpha = _multiply(albedo, (red, green, blue)), alpha * opacity
                emitted_color = (
                    _multiply(emission, (red, green, blue)) if material.is_emission_textured else emission
                )
            _store(buffer, _NORMAL + index, normal)
            _store(buffer, _DIFFUSE + index, albedo)
            _store(buffer, _COLOR + index, emitted_color)
            buffer[_ALPHA + index] = alpha if material.mode == GLASS_MODE else _ONE
            buffer[_OPACITY + index] = alpha
            buffer[_METALLIC + index], buffer[_SMOOTHNESS + index] = material.metallic, material.smoothness


@compile_kernel
def _add_environment(buffer: Float32Array, lighting: Lighting) -> None:
    """Split the albedo into diffuse and specular colours, and add ambient light and reflections."""
    ground_color, equator_color, sky_color = _to_vectors(lighting.ambient)
    centre, low, high = _to_vectors(lighting.probe_box)
    for i in range(_CHUNK_SIZE):
        normal, albedo = _normalize(_load(buffer, _NORMAL + i)), _load(buffer, _DIFFUSE + i)
        metallic = buffer[_METALLIC + i]
        diffuse = _scale(albedo, (_ONE - _DIELECTRIC_F0) * (_ONE - metallic) * buffer[_ALPHA + i])
        vertical_weight = f32(0.27) + f32(0.18) * normal[1] * normal[1]
        ambient = _add_scaled(
            _scale(equator_color, _ONE - _TWO * f32(0.8) * vertical_weight),
            sky_color,
            f32(0.8) * (vertical_weight + f32(0.45) * normal[1]),
        )
        ambient = _add_scaled(ambient, ground_color, f32(0.8) * (vertical_weight - f32(0.45) * normal[1]))
        _store(buffer, _NORMAL + i, normal)
        _store(buffer, _DIFFUSE + i, diffuse)
        _store(buffer, _SPECULAR + i, _mix(albedo, _DIELECTRIC_F0, _ONE - metallic))
        _store(buffer, _COLOR + i, _add_scaled(_load(buffer, _COLOR + i), _multiply(diffuse, ambient), _ONE))
    for i in range(_CHUNK_SIZE):
        normal, view = _load(buffer, _NORMAL + i), _load(buffer, _VIEW + i)
        point = _load(buffer, _POSITION + i)
        ray = _add_scaled(_scale(view, -_ONE), normal, _TWO * dot(normal, view))
        distance = min(
            abs((high[0] if ray[0] > _ZERO else low[0]) - point[0]) / (abs(ray[0]) + _EPSILON),
            abs((high[1] if ray[1] > _ZERO else low[1]) - point[1]) / (abs(ray[1]) + _EPSILON),
            abs((high[2] if ray[2] > _ZERO else low[2]) - point[2]) / (abs(ray[2]) + _EPSILON),
        )
        x, y, z = _add_scaled(_add_scaled(point, centre, -_ONE), ray, distance)
        scale = _ONE / (abs(x) + abs(y) + abs(z) + _EPSILON)
        x, z = x * scale, z * scale
        u = x if y < _ZERO else np.copysign(_ONE - abs(z), x)
        v = z if y < _ZERO else np.copysign(_ONE - abs(x), z)
        extent = f32(0.5 - 0.5 / PROBE_SIDE)
        buffer[_U + i], buffer[_V + i] = _HALF + extent * u, _HALF + extent * v
        roughness = _ONE - buffer[_SMOOTHNESS + i]
        buffer[_W + i] = roughness * (f32(1.7) - f32(0.7) * roughness) * f32(PROBE_LEVEL_COUNT - 1) + _HALF
    for i in range(_CHUNK_SIZE):
        offset = min(max(int(buffer[_W + i]), 0), PROBE_LEVEL_COUNT - 1) * PROBE_SIDE**2
        red, green, blue, _ = sample_texture(
            lighting.probe, offset, PROBE_SIDE, buffer[_U + i], buffer[_V + i]
        )
        _store(buffer, _TO_LIGHT + i, (red, green, blue))
    for i in range(_CHUNK_SIZE):
        smoothness = buffer[_SMOOTHNESS + i]
        roughness = _ONE - smoothness
        grazing_term = _saturate(smoothness + _ONE - (_ONE - _DIELECTRIC_F0) * (_ONE - buffer[_METALLIC + i]))
        fresnel = _compute_fresnel(abs(dot(_load(buffer, _NORMAL + i), _load(buffer, _VIEW + i))))
        reflection = _multiply(
            _load(buffer, _TO_LIGHT + i), _mix(_load(buffer, _SPECULAR + i), grazing_term, fresnel)
        )
        surface_reduction = _ONE - f32(0.28) * roughness * roughness * roughness
        _store(buffer, _COLOR + i, _add_scaled(_load(buffer, _COLOR + i), reflection, surface_reduction))


@compile_kernel
def _attenuate_light(buffer: Float32Array, lights: np.ndarray, index: int) -> bool:
    """Fill in the direction to the light and its weight. Return False if its contribution is negligible."""
    light = lights[index]
    position, direction = _to_vector(light.position), _to_vector(light.direction)
    is_directional, is_spot = light.type == DIRECTIONAL_LIGHT, light.type == SPOT_LIGHT
    inverse_range, tangent, total_weight = _ONE / (light.range * light.range), light.cone_tangent, _ZERO
    for i in range(_CHUNK_SIZE):
        offset = _add_scaled(position, _load(buffer, _POSITION + i), -_ONE)
        range_ratio = dot(offset, offset) * inverse_range
        weight = _saturate((_ONE - range_ratio) * f32(1 / 0.36)) / (_ONE + f32(25) * range_ratio)
        to_light = _scale(direction, -_ONE) if is_directional else _normalize(offset)
        cosine = max(-dot(to_light, direction), f32(1e-3))
        radius = np.sqrt(max(_ONE - cosine * cosine, _ZERO)) / (cosine * tangent)
        weight = (
            _ONE if is_directional else weight * (_saturate(f32(4) * (_ONE - radius)) if is_spot else _ONE)
        )
        weight *= max(dot(to_light, _load(buffer, _NORMAL + i)), _ZERO)
        _store(buffer, _TO_LIGHT + i, to_light)
        buffer[_WEIGHT + i] = weight
        total_weight += weight
    return bool(total_weight * max(_to_vector(light.color)) > f32(_CHUNK_SIZE * _MIN_MEAN_INTENSITY))


@compile_kernel
def _apply_shadow(buffer: Float32Array, lights: np.ndarray, index: int, shadow_maps: Float32Array) -> None:
    light = lights[index]
    position, texel_angle = _to_vector(light.position), light.shadow_texel_angle
    side, strength, matrix = np.int64(light.shadow_side), light.shadow_strength, light.shadow_projection
    rows = _to_vectors(matrix)
    is_directional, half_side, max_coordinate = (
        light.type == DIRECTIONAL_LIGHT,
        f32(side / 2),
        f32(side - 1.001),
    )
    for i in range(_CHUNK_SIZE):
        offset = _add_scaled(_load(buffer, _POSITION + i), position, -_ONE)
        # Moving the point off its surface by over one texel prevents self-shadowing.
        margin = f32(1.5) * texel_angle * np.sqrt(dot(offset, offset))
        x, y, z = offset = _add_scaled(offset, _load(buffer, _NORMAL + i), margin)
        is_x_major, is_y_major = (abs(x) >= abs(y)) & (abs(x) >= abs(z)), abs(y) >= abs(z)
        u, v = y if is_x_major else z if is_y_major else x, z if is_x_major else x if is_y_major else y
        w = x if is_x_major else y if is_y_major else z
        face = (_ZERO if is_x_major else _TWO if is_y_major else f32(4)) + (_ONE if w < _ZERO else _ZERO)
        inverse_depth = _ONE / (dot(rows[2], offset) if is_directional else abs(w) + _EPSILON)
        u = (
            dot(rows[0], offset) * inverse_depth
            if is_directional
            else (u * inverse_depth + _ONE) * half_side - _HALF
        )
        v = (
            dot(rows[1], offset) * inverse_depth
            if is_directional
            else (v * inverse_depth + _ONE) * half_side - _HALF
        )
        u, v = min(max(u, _ZERO), max_coordinate), min(max(v, _ZERO), max_coordinate)
        column, row = np.floor(u), np.floor(v)
        buffer[_U + i], buffer[_V + i] = u - column, v - row
        buffer[_W + i] = inverse_depth * (_ONE + _HALF * texel_angle)
        buffer[_INDEX + i] = ((_ZERO if is_directional else face) * f32(side) + row) * f32(side) + column
    texels = shadow_maps[light.shadow_offset :]
    for i in range(_CHUNK_SIZE):
        upper_index = np.uint32(np.int32(buffer[_INDEX + i]))
        lower_index = np.uint32(upper_index + side)
        _store(
            buffer,
            _SAMPLES + i,
            (texels[upper_index], texels[upper_index + np.uint32(1)], texels[lower_index]),
        )
        buffer[_SAMPLES + 3 * _CHUNK_SIZE + i] = texels[lower_index + np.uint32(1)]
    for i in range(_CHUNK_SIZE):
        threshold, u, v = buffer[_W + i], buffer[_U + i], buffer[_V + i]
        a, b, c = _load(buffer, _SAMPLES + i)
        upper_occlusion = (_ONE - u if a > threshold else _ZERO) + (u if b > threshold else _ZERO)
        lower_occlusion = (_ONE - u if c > threshold else _ZERO) + (
            u if buffer[_SAMPLES + 3 * _CHUNK_SIZE + i] > threshold else _ZERO
        )
        buffer[_WEIGHT + i] *= _ONE - strength * (upper_occlusion + (lower_occlusion - upper_occlusion) * v)


@compile_kernel
def _add_light(buffer: Float32Array, color: Vector) -> None:
    """Add Burley's diffuse term and a GGX specular term, whose square root is taken in gamma space."""
    for i in range(_CHUNK_SIZE):
        normal, view = _load(buffer, _NORMAL + i), _load(buffer, _VIEW + i)
        to_light = _load(buffer, _TO_LIGHT + i)
        half_vector = _normalize(_add_scaled(view, to_light, _ONE))
        n_l, n_v = _saturate(dot(normal, to_light)), abs(dot(normal, view))
        n_h, l_h = _saturate(dot(normal, half_vector)), _saturate(dot(to_light, half_vector))
        perceptual_roughness = _ONE - buffer[_SMOOTHNESS + i]
        roughness = max(perceptual_roughness * perceptual_roughness, f32(0.002))
        retroreflection = _TWO * l_h * l_h * perceptual_roughness - _HALF
        diffuse = (_ONE + retroreflection * _compute_fresnel(n_l)) * (
            _ONE + retroreflection * _compute_fresnel(n_v)
        )
        masking = _TWO * n_l * n_v * (_ONE - roughness) + (n_l + n_v) * roughness + f32(1e-5)
        ggx_denominator = n_h * n_h * (roughness * roughness - _ONE) + _ONE
        specular = roughness / np.sqrt(_TWO * masking * (ggx_denominator * ggx_denominator + f32(1e-7)))
        reflected_color = _add_scaled(
            _scale(_load(buffer, _DIFFUSE + i), diffuse),
            _mix(_load(buffer, _SPECULAR + i), _ONE, _compute_fresnel(l_h)),
            specular,
        )
        total_color = _add_scaled(
            _load(buffer, _COLOR + i), _multiply(reflected_color, color), buffer[_WEIGHT + i]
        )
        _store(buffer, _COLOR + i, total_color)


@compile_kernel
def shade_pixels(
    library: MeshLibrary,
    material_library: MaterialLibrary,
    matrices: FloatArray,
    draws: Int32Array,
    lighting: Lighting,
    eye: FloatArray,
    rays: FloatArray,
    inverse_depths: Float32Array,
    triangle_ids: Int32Array,
    pixels: Int32Array,
    image: NDArray[np.uint8],
    is_blended: bool,
) -> None:
    """Shade the flat indices `pixels` of `image`, [size, size, 3], replacing them or blending over them.

    `rays` maps (column, row, 1) to a direction of unit depth.
    """
    size, output = len(image), image.reshape(-1)
    buffer, chunk_ids = np.zeros(_BUFFER_SIZE, f32), np.empty(_CHUNK_SIZE, np.int32)
    levels, background = (
        np.empty(3 * _CHUNK_SIZE, np.uint8),
        (255 * np.minimum(lighting.ambient[3], 1)).astype(np.uint8),
    )
    origin, depths, ids = _to_vector(eye), inverse_depths.reshape(-1), triangle_ids.reshape(-1)
    column_step, row_step, corner = _to_vector(rays[:, 0]), _to_vector(rays[:, 1]), _to_vector(rays[:, 2])
    for start in range(0, len(pixels), _CHUNK_SIZE):
        pixel_count = min(_CHUNK_SIZE, len(pixels) - start)
        for i in range(pixel_count):
            pixel = np.uint32(pixels[start + i])
            chunk_ids[i], buffer[_U + i], buffer[_W + i] = ids[pixel], pixel, depths[pixel]
        for i in range(_CHUNK_SIZE):
            row = np.floor((buffer[_U + i] + _HALF) / f32(size))
            ray = _add_scaled(
                _add_scaled(corner, row_step, row), column_step, buffer[_U + i] - row * f32(size)
            )
            depth = buffer[_W + i] = _ONE / max(buffer[_W + i], f32(0.01))
            _store(buffer, _POSITION + i, _add_scaled(origin, ray, depth))
            _store(buffer, _VIEW + i, _scale(_normalize(ray), -_ONE))
            _store(buffer, _DIFFUSE + i, (_ZERO, _ZERO, _ZERO))
            _store(buffer, _COLOR + i, (_ZERO, _ZERO, _ZERO))
        pixel_angle = np.sqrt(dot(column_step, column_step))
        _sample_surfaces(
            buffer, library, material_library, matrices, draws, chunk_ids[:pixel_count], pixel_angle
        )
        _add_environment(buffer, lighting)
        for index in range(len(lighting.lights)):
            if _attenuate_light(buffer, lighting.lights, index):
                if lighting.lights[index].shadow_strength > 0:
                    _apply_shadow(buffer, lighting.lights, index, lighting.shadow_maps)
                _add_light(buffer, _to_vector(lighting.lights[index].color))
        if is_blended:
            _blend_chunk(
                buffer, material_library.materials, draws, chunk_ids[:pixel_count], pixels[start:], output
            )
        for i in range(3 * _CHUNK_SIZE):
            levels[i] = np.int32(_saturate(buffer[_COLOR + i]) * f32(255) + _HALF)
        for i in range(pixel_count):
            pixel = np.uint32(3 * pixels[start + i])
            for channel in range(3):
                level = (
                    background[channel] if chunk_ids[i] == BACKGROUND else levels[channel * _CHUNK_SIZE + i]
                )
                output[pixel + np.uint32(channel)] = level


@compile_kernel
def _blend_chunk(
    buffer: Float32Array,
    materials: np.ndarray,
    draws: Int32Array,
    triangle_ids: Int32Array,
    pixels: Int32Array,
    output: NDArray[np.uint8],
) -> None:
    """Blend the chunk's transparent surfaces over the existing colours of `output`."""
    for i, triangle_id in enumerate(triangle_ids):
        mode, pixel = materials[draws[triangle_id >> TRIANGLE_BITS, MATERIAL]].mode, 3 * pixels[i]
        color, alpha = _load(buffer, _COLOR + i), buffer[_OPACITY + i]
        if mode == GLASS_MODE:
            alpha = _ONE - (_ONE - alpha) * (_ONE - _DIELECTRIC_F0) * (_ONE - buffer[_METALLIC + i])
        else:
            alpha = f32(alpha >= _HALF) if mode == CUTOUT_MODE else alpha
            color = _scale(color, alpha)
        background_color = f32(output[pixel]), f32(output[pixel + 1]), f32(output[pixel + 2])
        _store(buffer, _COLOR + i, _add_scaled(color, background_color, (_ONE - alpha) * f32(1 / 255)))
