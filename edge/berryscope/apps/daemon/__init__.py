"""The daemon behind `berryscope run`: the pipeline plus configuration, health reports, MQTT and the web page."""
