"""The training loop, shared by both model families and `adapt`."""
