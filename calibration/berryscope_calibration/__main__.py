from berryscope.apps.cli import main

main("calibrate")
