"""Shortest paths and their edges, as the reference defines them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..limits import UNREACHABLE

try:
    from numba import njit
except ImportError as error:
    raise ImportError("the reference's paths need numba: pip install numba") from error

NO_SPLIT = -1


@njit
def floyd_warshall(adjacency: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each pair's distance, and the node at which its path is split.

    Ascending `k` and strict improvement decide between equally short paths.
    """
    n = len(adjacency)
    distance = np.where(adjacency, 1, UNREACHABLE)
    np.fill_diagonal(distance, 0)
    split = np.full((n, n), NO_SPLIT)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                if distance[i, k] + distance[k, j] < distance[i, j]:
                    distance[i, j] = distance[i, k] + distance[k, j]
                    split[i, j] = k
    return distance, split


@njit
def path_edges(
    distance: NDArray[Any], split: NDArray[Any], features: NDArray[Any], hops: int, legacy: bool
) -> NDArray[Any]:
    """[n, n, hops, columns]: `features[u, v]` for each path's first edges, and -1 past its end.

    The legacy rule mistakes a split at node 0 for a direct edge.
    """
    n = len(distance)
    edges = np.full((n, n, hops, features.shape[2]), -1)
    waypoints = np.empty(n + 1, np.int64)  # a stack of the nodes still to be reached
    for i in range(n):
        for j in range(n):
            if i == j or distance[i, j] == UNREACHABLE:
                continue
            here, hop, top = i, 0, 0
            waypoints[0] = j
            while top >= 0 and hop < hops:
                goal = waypoints[top]
                middle = split[here, goal]
                if middle == NO_SPLIT or (legacy and middle == 0):
                    for column in range(features.shape[2]):
                        edges[i, j, hop, column] = features[here, goal, column]
                    here, hop, top = goal, hop + 1, top - 1
                else:
                    top += 1
                    waypoints[top] = middle
    return edges
