from berryscope.apps.cli import main

main("train", "evaluate", "label")
