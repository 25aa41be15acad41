"""A procedural blueberry row with ground truth. Everything is generated from a seed; there are no assets."""

from berryscope.simulator.backdrops import backdrop
from berryscope.simulator.canvas import Scene
from berryscope.simulator.passes import film, generate_positions, hesitate, true_counts
from berryscope.simulator.row import Row
from berryscope.simulator.stills import still

__all__ = ["Row", "Scene", "backdrop", "film", "generate_positions", "hesitate", "still", "true_counts"]
