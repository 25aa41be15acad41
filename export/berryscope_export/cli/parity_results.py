"""Console output of the commands that run the parity check."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from berryscope.deploy.parity import ParityResult

NEXT_STEPS = "Next: `berryscope model install` it on a device, or `berryscope model publish` it to every rig."


def print_parity_results(results: Sequence[ParityResult]) -> None:
    from berryscope.deploy.parity import INT8_REMEDY

    print("Passed the parity check:", *(result.summary for result in results if result.passed), sep="\n  ")
    for result in results:
        if not result.passed:
            outcome = "The bundle was written without it, so devices run floats, which is slower"
            print(f"warning: {result.rejection_reason}. {outcome}. To get it, {INT8_REMEDY}.", file=sys.stderr)
