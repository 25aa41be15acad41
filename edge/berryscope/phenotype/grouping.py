"""Grouping of berries into clusters, as connected components by proximity and size."""

import numpy as np

from berryscope.inference.decode.range_search import find_points_in_boxes

MAX_GAP = 0.4
"""The largest gap within a cluster, in mean diameters of the two berries."""
MAX_SIZE_RATIO = 2.5
"""A berry that appears this many times smaller than its neighbor is at a different depth."""


def group_berries(boxes: np.ndarray) -> list[np.ndarray]:
    """Return the indices into (N, 4) xyxy `boxes` of each group, largest first. An isolated berry is a group of 1."""
    centers = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
    diameters = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    radii = diameters * (1 + MAX_GAP)
    # Each pair is found from its larger berry, whose search box contains the smaller one's center.
    first, second = find_points_in_boxes(centers, centers - radii, centers + radii)
    is_near = np.hypot(*(centers[:, first] - centers[:, second])) <= (radii[first] + radii[second]) / 2
    is_similar = (diameters[second] <= diameters[first]) & (diameters[second] * MAX_SIZE_RATIO >= diameters[first])
    neighbors: list[list[int]] = [[] for _ in boxes]
    for larger, smaller in zip(
        first[is_near & is_similar].tolist(), second[is_near & is_similar].tolist(), strict=True
    ):
        neighbors[larger].append(smaller)
        neighbors[smaller].append(larger)
    return sorted(_find_connected_components(neighbors), key=len, reverse=True)


def _find_connected_components(neighbors: list[list[int]]) -> list[np.ndarray]:
    components, visited = [], set()
    for root in range(len(neighbors)):
        if root not in visited:
            members = [root]
            visited.add(root)
            for member in members:  # breadth-first: the list grows during iteration
                unvisited = set(neighbors[member]) - visited
                members += unvisited
                visited |= unvisited
            components.append(np.sort(members))
    return components
