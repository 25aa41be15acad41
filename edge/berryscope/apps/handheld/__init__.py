"""The web page that controls a handheld rig from a phone. Its text and JSON call a pass a "walk"."""
