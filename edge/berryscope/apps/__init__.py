"""Entry points: argument parsing and presentation."""
