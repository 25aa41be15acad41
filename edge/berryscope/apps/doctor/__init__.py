"""Diagnostics for a device and its models."""
