"""The official evaluator's A* over cells and headings. It is a separate module because it imports numba."""

import heapq

import numpy as np
from numba import njit
from numpy.typing import NDArray

from alfred_ext.worlds.grid import DIRECTIONS

_STEP_COST = 1.0001
_OFF_LAYOUT_COST = 100_000.0


@njit(cache=True)
def search_route(
    walkable: NDArray[np.bool_], origin: int, goal: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the route's nodes from `goal` to `origin`, and each node's distance in actions.

    A distance ends at the goal, or where the route leaves `walkable`, [X, Z]. A node is (x * Z + z) * 4 +
    heading. The heuristic overestimates a turn from heading 3 to 0, and edges are expanded in the official
    graph's order, so that ties break identically.
    """
    width, depth = walkable.shape
    goal_x, goal_z, goal_heading = goal // 4 // depth, goal // 4 % depth, goal % 4
    best_costs = np.full(walkable.size * 4, np.inf)
    parents = np.empty(walkable.size * 4, np.int64)
    best_costs[origin], push_count = 0.0, 0
    frontier = [(0.0, push_count, 0.0, origin)]
    while True:
        _, _, path_cost, node = heapq.heappop(frontier)
        if node == goal:
            break
        if path_cost > best_costs[node]:
            continue
        for turn in (1, -1, 0) if node % 4 < 2 else (0, 1, -1):
            x, z, heading, cost = node // 4 // depth, node // 4 % depth, (node + turn) % 4, path_cost + 1
            if turn == 0:
                x, z = x + DIRECTIONS[heading][0], z + DIRECTIONS[heading][1]
                if not (0 <= x < width and 0 <= z < depth):
                    continue
                cost = path_cost + (_STEP_COST if walkable[x, z] else _OFF_LAYOUT_COST)
            successor = (x * depth + z) * 4 + heading
            if cost < best_costs[successor]:
                best_costs[successor], parents[successor], push_count = cost, node, push_count + 1
                heuristic = abs(x - goal_x) + abs(z - goal_z) + abs(heading - goal_heading)
                heapq.heappush(frontier, (cost + heuristic, push_count, cost, successor))

    nodes, distances = [goal], [0]
    while node != origin:
        cell, node = node // 4, parents[node]
        leaves_layout = cell != node // 4 and not walkable[cell // depth, cell % depth]
        nodes.append(node)
        distances.append(0 if leaves_layout else distances[-1] + 1)
    return np.array(nodes), np.array(distances)
