"""Import of photos and videos: the plot and date of each file, and its way into the field log."""
