"""Model inference on the available hardware."""
