"""The rasterizer against a reference ray caster, and the shader against Unity's formulas."""

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from alfred_ext.worlds.replica.geometry import create_box, create_matrix, create_rotation
from alfred_ext.worlds.replica.renderer.frame import MAX_DEPTH, Frame
from alfred_ext.worlds.replica.renderer.lighting import DrawList, compute_lighting
from alfred_ext.worlds.replica.renderer.meshes import Mesh, create_cube_mesh, create_quad_mesh, pack_meshes
from alfred_ext.worlds.replica.renderer.rasterizer import CASTS_SHADOW, LABEL, MOVABLE, OPAQUE, TRANSPARENT
from alfred_ext.worlds.replica.renderer.shader import (
    DIRECTIONAL_LIGHT,
    FADE_MODE,
    MATERIAL_TYPE,
    MIRROR_MODE,
    POINT_LIGHT,
    SPOT_LIGHT,
    MaterialLibrary,
)
from alfred_ext.worlds.replica.renderer.textures import build_mipmaps
from alfred_ext.worlds.replica.rooms import Environment
from tests.worlds.replica.scenes import compute_pixel_rays

CUBE_MESH, QUAD_MESH = 0, 1
MESHES = pack_meshes([create_cube_mesh(1), create_quad_mesh(np.zeros((1, 3)), np.eye(3)[:1], np.eye(3)[1:2])])
WHITE, RED, TEXTURED, HALF_RED, MIRROR, EMISSIVE = range(6)
SOLID_FLAGS = OPAQUE | CASTS_SHADOW
WALL_BOX = create_box((-5, -5, 2), (5, 5, 2.1))


def cast_rays(triangles, eye, rays):
    """Return the depth and index of the nearest front face, from each ray's barycentric coordinates."""
    systems = np.empty((*rays.shape[:2], len(triangles), 3, 3))
    systems[..., 0], systems[..., 1:] = -rays[:, :, None], (triangles[:, 1:] - triangles[:, :1]).mT
    depth, u, v = np.moveaxis(np.linalg.solve(systems, (eye - triangles[:, 0])[..., None])[..., 0], -1, 0)
    is_hit = (u > 0) & (v > 0) & (u + v < 1) & (depth > 0.1) & (np.linalg.det(systems) > 0)
    depth = np.where(is_hit, depth, MAX_DEPTH)
    return depth.min(-1), depth.argmin(-1)


@pytest.mark.parametrize("seed", range(6))
def test_random_triangles_match_a_ray_caster(seed):
    """Some triangles cross the camera's plane. For an odd `seed`, the matrices are reflections."""
    rng, size = np.random.default_rng(seed), 41
    local_triangles = rng.normal(size=(3, 70, 1, 3)) + rng.normal(size=(3, 70, 3, 3)) * rng.choice(
        [0.1, 1], (3, 70, 1, 1)
    )
    local_triangles = local_triangles.astype(np.float32)
    meshes = [
        Mesh(rows.reshape(-1, 3), np.ones((210, 5), np.float32), np.arange(210).reshape(-1, 3))
        for rows in local_triangles
    ]
    scales = rng.uniform(0.5, 2, (3, 3)) * (-1) ** seed
    matrices = np.array(
        [create_matrix(rng.normal(size=3), Rotation.random(rng=rng).as_matrix() * scale) for scale in scales]
    )
    draws = np.array([(index, 0, index + 1, OPAQUE) for index in range(3)], np.int32)
    eye, yaw = rng.normal(size=3), rng.uniform(0, 360)
    frame = Frame(
        pack_meshes(meshes), DrawList(matrices, draws), create_matrix(eye, create_rotation(yaw, 30)), size
    )
    world_triangles = local_triangles @ matrices[:, None, :3, :3].mT + matrices[:, None, None, :3, 3]
    depths, indices = cast_rays(
        world_triangles[:, :, :: (-1) ** seed].reshape(-1, 3, 3), eye, compute_pixel_rays(yaw, 30, size)
    )
    assert (depths < MAX_DEPTH).mean() > 0.2
    assert frame.depths == pytest.approx(depths, rel=1e-3)
    assert (frame.instances == (indices // 70 + 1) * (depths < MAX_DEPTH)).all()


@pytest.mark.parametrize("size", [1, 2, 99, 100, 301])
def test_adjacent_triangles_leave_no_gap(size):
    frame = create_frame([(create_box((-2, -2, 1), (2, 2, 2)), CUBE_MESH, WHITE, OPAQUE)], size)[0]
    assert frame.depths == pytest.approx(np.ones((size, size)))


def create_frame(rows, size=61):
    """Each row is a matrix, a mesh, a material and flags. The camera looks along z from the origin."""
    draws = [(mesh, material, index + 1, flags) for index, (_, mesh, material, flags) in enumerate(rows)]
    draw_list = DrawList(np.array([row[0] for row in rows]), np.array(draws, np.int32))
    return Frame(MESHES, draw_list, np.eye(4), size), draw_list


def shade_rows(rows, lights=(), ambient=0.0):
    """Materials are rough dielectrics, and the reflection probe is outside everything, under a black sky."""
    materials = np.zeros(6, MATERIAL_TYPE)
    materials["color"] = [
        (1, 1, 1, 1),
        (1, 0, 0, 1),
        (1, 1, 1, 1),
        (1, 0, 0, 0.5),
        (1, 1, 1, 1),
        (0, 0, 0, 1),
    ]
    materials["texture_side"][TEXTURED], materials["texture_transform"][TEXTURED] = 64, (1, 1, 0, 0)
    materials["mode"][[HALF_RED, MIRROR]], materials["emission"][EMISSIVE] = (
        (FADE_MODE, MIRROR_MODE),
        (0, 1, 0),
    )
    quadrants = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 255)]], np.uint8)
    library = MaterialLibrary(
        materials, build_mipmaps(Image.fromarray(quadrants.repeat(32, 0).repeat(32, 1)), 64)
    )
    bounds = np.array([(-3.0, -3, -3), (3, 3, 3)])
    colors = np.array([[ambient] * 3] * 3 + [[0.0] * 3])
    environment = Environment(colors, np.array([(0, 500, 0), *(1000 * bounds)]), bounds)
    frame, draw_list = create_frame(rows)
    is_static = np.arange(len(rows)) == 0
    lighting = compute_lighting(
        MESHES, library, environment, draw_list, is_static, np.reshape(lights, (-1, 13))
    )
    return frame.shade_image(library, lighting).astype(float) / 255


def create_light(light_type, position=(0, 0, 0), direction=(0, 0, 1), cone_tangent=1.0, shadow_strength=0.0):
    return [light_type, *position, *direction, 0.5, 0.5, 0.5, 10, cone_tangent, shadow_strength]


def test_normal_incidence_matches_the_standard_shader():
    """At full roughness, Burley's term is 1 and GGX's is sqrt(1 / 4). At 2 m of 10, attenuation is 1 / 2."""
    expected = 0.5 * (1 - 0.2209 + 0.5 * 0.2209)
    for light_type, attenuation in ((DIRECTIONAL_LIGHT, 1), (POINT_LIGHT, 0.5), (SPOT_LIGHT, 0.5)):
        image = shade_rows([(WALL_BOX, CUBE_MESH, WHITE, SOLID_FLAGS)], [create_light(light_type)])
        assert image[30, 30] == pytest.approx([expected * attenuation] * 3, abs=0.004)


def test_spot_light_is_limited_to_its_cone():
    image = shade_rows(
        [(WALL_BOX, CUBE_MESH, WHITE, SOLID_FLAGS)], [create_light(SPOT_LIGHT, cone_tangent=0.3)]
    )
    assert ((image[30, :, 0] > 0) == (abs(compute_pixel_rays(0, 0, 61)[30, :, 0]) < 0.3)).all()


@pytest.mark.parametrize("light_type", [DIRECTIONAL_LIGHT, POINT_LIGHT])
def test_shadow_position_matches_the_geometry(light_type):
    """The occluder is out of view, on the line from the light at (2, 0, 0) to the wall's centre."""
    light = create_light(light_type, (2, 0, 0), (-(0.5**0.5), 0, 0.5**0.5), shadow_strength=0.6)
    rows = [
        (WALL_BOX, CUBE_MESH, WHITE, SOLID_FLAGS),
        (create_box((0.9, -0.1, 0.9), (1.1, 0.1, 1.1)), CUBE_MESH, WHITE, SOLID_FLAGS),
    ]
    lit_image, shadowed_image = shade_rows(rows[:1], [light]), shade_rows(rows, [light])
    assert (
        shadowed_image[30, 30] == pytest.approx(0.4 * lit_image[30, 30], abs=0.005) and lit_image.min() > 0.05
    )
    assert (shadowed_image[:18] == lit_image[:18]).all() and (
        lit_image == shade_rows(rows[:1], [[*light[:-1], 0]])
    ).all()


def test_texture_orientation_is_preserved():
    image = shade_rows([(create_matrix((0, 0, 1.5)), QUAD_MESH, TEXTURED, SOLID_FLAGS)], ambient=1)
    corners = image[[10, 10, 50, 50], [10, 50, 10, 50]]
    assert corners == pytest.approx(0.779 * np.array([(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)]), abs=0.005)


def test_glass_is_blended_and_labelled_but_has_no_depth():
    rows = [
        (WALL_BOX, CUBE_MESH, WHITE, SOLID_FLAGS),
        (create_matrix((0, 0, 1)), QUAD_MESH, HALF_RED, TRANSPARENT | LABEL),
    ]
    frame = create_frame(rows)[0]
    assert (frame.instances == 2).all() and frame.depths == pytest.approx(np.full((61, 61), 2))
    assert shade_rows(rows, ambient=1)[30, 30] == pytest.approx([0.779, 0.39, 0.39], abs=0.005)


def test_label_occludes_static_geometry_but_not_an_item():
    item = create_box((-0.2, -0.2, 1.5), (0.2, 0.2, 2))
    rows = [
        (WALL_BOX, CUBE_MESH, WHITE, SOLID_FLAGS),
        (item, CUBE_MESH, RED, OPAQUE | MOVABLE),
        (create_matrix((0, 0, 1)), QUAD_MESH, RED, LABEL),
    ]
    assert create_frame(rows)[0].instances[30, [0, 30]].tolist() == [3, 2]
    assert (shade_rows(rows, ambient=1) == shade_rows(rows[:2], ambient=1)).all()


def test_mirror_reflects_geometry_behind_the_camera():
    """The mirror is at z = 1, so the box at z = -1 appears at a depth of 3."""
    rows = [
        (create_matrix((0, 0, 1)), QUAD_MESH, MIRROR, SOLID_FLAGS),
        (create_box((0.3, 0.6, -1.01), (0.9, 1.2, -1)), CUBE_MESH, EMISSIVE, SOLID_FLAGS),
    ]
    x, y, _ = np.moveaxis(3 * compute_pixel_rays(0, 0, 61), -1, 0)
    expected = (abs(x - 0.6) < 0.3) & (abs(y - 0.9) < 0.3)
    assert ((shade_rows([*rows, (WALL_BOX, CUBE_MESH, WHITE, SOLID_FLAGS)])[..., 1] > 0.9) == expected).all()
