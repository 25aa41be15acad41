"""The plot, cultivar and date of each photo or video, for both `import` and `phenotype`."""

from berryscope.importing.media.items import ImportPlan, MediaItem, MetadataOptions, PlotMetadata, SkippedFile
from berryscope.importing.media.planning import plan_import

__all__ = ["ImportPlan", "MediaItem", "MetadataOptions", "PlotMetadata", "SkippedFile", "plan_import"]
