import json
import subprocess
import sys

COMMAND = [sys.executable, "-m", "berryscope"]


def run_berryscope(*arguments, check=True, timeout=600, **options):
    """Run the real command in its own process."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert not check or result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]
