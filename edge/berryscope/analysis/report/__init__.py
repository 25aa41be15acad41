"""The HTML report: one self-contained page about the log of a device or a fleet."""
