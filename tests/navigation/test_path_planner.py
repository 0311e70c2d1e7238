import numpy as np
import pytest
from scipy.sparse import dok_array
from scipy.sparse.csgraph import dijkstra

from alfred_ext.navigation.path_planner import (
    ARRIVED,
    STEP_COST,
    UNREACHABLE,
    search_routes,
    select_first_action,
)
from alfred_ext.worlds.grid import Pose


@pytest.mark.parametrize("seed", range(5))
def test_costs_are_scipys_and_the_first_actions_are_all_that_begin_a_cheapest_route(seed):
    costs = np.pad(np.random.default_rng(seed).choice([0, 2, 2, 3, 12], (7, 6)), 1).astype(np.uint8)
    shape = (*costs.shape, 4)
    graph, successors = dok_array((np.prod(shape),) * 2), {}
    for x, z, heading in np.ndindex(7, 6, 4):
        pose = Pose(x + 1, z + 1, heading)
        ends = [(*pose.ahead, heading), (*pose[:2], (heading - 1) % 4), (*pose[:2], (heading + 1) % 4)]
        successors[pose] = list(zip(ends, (costs[pose.ahead], STEP_COST, STEP_COST), strict=True))
        for end, cost in successors[pose]:
            graph[np.ravel_multi_index(pose, shape), np.ravel_multi_index(end, shape)] = cost
    expected_costs, start = dijkstra(graph.tocsr()).reshape(shape * 2), Pose(4, 3, seed % 4)
    route_costs, first_actions = search_routes(costs, *start)
    assert np.array_equal(route_costs, expected_costs[start].clip(max=UNREACHABLE))
    assert select_first_action(first_actions[start]) == ARRIVED
    for end in map(tuple, np.argwhere((route_costs > 0) & (route_costs < UNREACHABLE))):
        optimal_actions = [
            action
            for action, (successor, cost) in enumerate(successors[start])
            if cost and cost + expected_costs[successor][end] == route_costs[end]
        ]
        assert first_actions[end] == sum(1 << action for action in optimal_actions)
        assert select_first_action(first_actions[end]) == optimal_actions[0]
