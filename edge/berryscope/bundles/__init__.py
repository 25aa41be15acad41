"""Model storage: bundles, manifests and checkpoint paths."""
