"""`berryscope doctor`"""

from functools import partial
from typing import Annotated

import typer

from berryscope.apps.cli.console import create_app, print_json, print_table
from berryscope.apps.cli.options import ConfigOption, DetectorOption, JsonOption, SourceOption
from berryscope.apps.cli.selection import LogOption

app = create_app()


@app.command()
def doctor(
    config: ConfigOption = None,
    source: SourceOption = None,
    log: LogOption = None,
    model: DetectorOption = None,
    self_test: Annotated[
        bool,
        typer.Option(
            "--self-test",
            help="Only test each back end against the CPU, with --model (also a segmenter) or else both models in use.",
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Diagnose this device and suggest a fix for each problem. Exit status 1 if there is any."""
    from berryscope.apps.daemon.config import Config, load_config
    from berryscope.apps.doctor.checks import run_checks

    apply_overrides = partial(Config.with_options, source=source, log=log, bundle=model)

    if self_test:
        from berryscope.apps.doctor.selftest import run_self_test

        result = run_self_test(apply_overrides(load_config(config)).model.bundle)
        if as_json:
            print_json({"passed": result.passed, "text": result.text})
        else:
            print(result.text)
        raise typer.Exit(0 if result.passed else 1)

    findings = list(run_checks(config, apply_overrides))
    problem_count = sum(finding.state == "problem" for finding in findings)
    if as_json:
        for finding in findings:
            print_json(finding._asdict())
    else:
        print_table(("Check", "State", "Finding"), findings)
        print(f"Problems found: {problem_count}" if problem_count else "No problems found.")
    raise typer.Exit(1 if problem_count else 0)
