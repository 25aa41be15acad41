"""`berryscope ros`: the daemon as a ROS 2 node. Only `node` imports ROS."""
