from berryscope.apps.cli import main

main("adapt", "export", "model")
