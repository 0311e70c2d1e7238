import numpy as np
import pytest
from scipy.optimize import linprog, lsq_linear
from scipy.spatial.transform import Rotation

from alfred_ext.worlds.replica.collision import NO_HIT, find_overlaps, intersect_ray, measure_distances
from alfred_ext.worlds.replica.geometry import create_matrix
from tests.worlds.replica.scenes import compute_box_depth


@pytest.fixture
def boxes():
    rng = np.random.default_rng(0)
    axes = Rotation.random(80, rng=rng).as_matrix() * rng.uniform(0.05, 1, (80, 1, 3))
    return np.array([create_matrix(0.6 * rng.normal(size=3), rows) for rows in axes])


def test_boxes_overlap_exactly_if_a_linear_program_finds_a_common_point(boxes):
    query_box = boxes[0]
    expected = [
        linprog(
            np.zeros(6),
            A_eq=np.hstack([query_box[:3, :3], -box[:3, :3]]),
            b_eq=(box - query_box)[:3, 3],
            bounds=(-1, 1),
        ).success
        for box in boxes
    ]
    assert 10 < sum(expected) < 70
    assert find_overlaps(boxes[:1], boxes, 0.0).tolist() == expected


def test_distances_match_bounded_least_squares(boxes):
    point = np.array([0.3, -0.2, 0.1])
    expected = [np.linalg.norm(lsq_linear(box[:3, :3], point - box[:3, 3], (-1, 1)).fun) for box in boxes]
    assert measure_distances(boxes, point[None])[0] == pytest.approx(expected, abs=1e-5)


def test_rays_match_the_intersections_with_each_face(boxes):
    origin, direction = np.array([0.1, 0.2, -4]), np.array([0.0, -0.05, 1])
    hits = [intersect_ray(boxes, index, tuple(origin), tuple(direction)) for index in range(len(boxes))]
    for hit, inverse_box in zip(hits, np.linalg.inv(boxes), strict=True):
        ray = (inverse_box[:3, :3] @ direction)[None, None]
        expected = compute_box_depth(inverse_box[:3] @ [*origin, 1], ray, [-1] * 3, [1] * 3).item()
        assert hit == pytest.approx(min(expected, NO_HIT))
    assert 10 < hits.count(NO_HIT) < 70
