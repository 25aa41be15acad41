"""Cluster traits: count, maturity and compactness. docs/reference/traits.md defines them."""

from berryscope.phenotype.drawing import draw_phenotype
from berryscope.phenotype.phenotyper import Phenotyper
from berryscope.phenotype.traits import Cluster, Phenotype
from berryscope.phenotype.views import ClusterTraits, combine_views

__all__ = ["Cluster", "ClusterTraits", "Phenotype", "Phenotyper", "combine_views", "draw_phenotype"]
