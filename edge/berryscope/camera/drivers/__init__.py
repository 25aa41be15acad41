"""Live camera drivers. Each runs in a subprocess and delivers unconverted pixels."""
