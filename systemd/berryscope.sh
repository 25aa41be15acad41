#!/bin/sh
# Installed as /usr/local/bin/berryscope. With sudo, commands act on the service's models, calibration and log.
if [ "$(id -u)" = 0 ]; then
    export BERRYSCOPE_HOME="${BERRYSCOPE_HOME:-/var/lib/berryscope}"
    export BERRYSCOPE_CONFIG="${BERRYSCOPE_CONFIG:-/etc/berryscope/config.toml}"
    export PATH="$PATH:/usr/local/cuda/bin"
    umask 002
fi
exec /opt/berryscope/bin/python -I -m berryscope "$@"
