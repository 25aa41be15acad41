"""The model update step of a sync: fetch signed releases, run the parity check, and install them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from berryscope.apps.cli.console import print_note, show_steps
from berryscope.errors import BerryscopeError

if TYPE_CHECKING:
    from berryscope.bundles.bundle import Bundle
    from berryscope.bundles.manifest import Task
    from berryscope.deploy.engines import ProgressCallback
    from berryscope.storage.sync.target import SyncTarget

DAEMON_RELOAD_NOTE = "A running daemon loads it when its current pass ends."


def update_models(url: str, as_json: bool = False) -> list[str]:
    """Fetch models from `url` and install them. Prints status (to stderr if `as_json`) and returns error messages."""
    from berryscope.storage.sync.urls import open_target

    try:
        errors = fetch_models(url, as_json)
    except BerryscopeError as error:  # a previously fetched model can still be installed
        return [str(error), *install_fetched_models(as_json=as_json)]
    errors += install_fetched_models(as_json=as_json)
    with suppress(BerryscopeError, OSError), open_target(url) as target:  # `fetch_models` has printed any error
        _write_rig_report(target, None)
    return errors


def fetch_models(url: str, as_json: bool = False, config: Path | None = None) -> list[str]:
    from berryscope.deploy import releases
    from berryscope.deploy.keys import TrustedKeys
    from berryscope.deploy.updater import ModelUpdater
    from berryscope.storage.sync.urls import open_target, parse_local_directory

    has_trusted_key = bool(TrustedKeys().list_ids())
    if not has_trusted_key and not parse_local_directory(url):
        return []  # the store's credentials may be restricted to uploading records
    errors = []
    with open_target(url) as target:
        tasks, unsigned = releases.scan_target(target)
        if not has_trusted_key:
            if tasks:
                typer.echo(f"{target.label} offers a model. To accept it: berryscope model trust KEY.pub", err=as_json)
            return []
        for task in tasks:
            try:
                with show_steps("Fetching a model"):
                    status = ModelUpdater(task).fetch_release(target)
                if status:
                    typer.echo(status, err=as_json)
            except BerryscopeError as error:
                errors.append(str(error))
        for directory in unsigned:
            errors.append(
                f"{target.label}/{directory}: rejected because it is not signed; "
                "remove it, and upload it with `berryscope model publish`"
            )
        try:
            _write_rig_report(target, config)
        except (BerryscopeError, OSError) as error:
            print_note(f"`berryscope model status` will not show this rig's model: {error}")
    return errors


def install_fetched_models(
    prepare: Callable[[Bundle, ProgressCallback], object] | None = None,
    as_json: bool = False,
    config: Path | None = None,
) -> list[str]:
    """Install the fetched models, revert withdrawn ones, and return error messages.

    `prepare` builds a bundle's engines and runs the parity check; by default on this device's default back end.
    """
    from berryscope.bundles.shipped import DEFAULT_MODELS
    from berryscope.deploy.updater import ModelUpdater

    def prepare_with_progress(bundle: Bundle) -> None:
        from berryscope.deploy import device

        with show_steps(f"Checking {bundle.label}") as report:
            prepare(bundle, report) if prepare else device.prepare_bundle(bundle, report=report)

    def print_reverted(bundle: Bundle) -> None:
        typer.echo(f"The model in use was withdrawn, so {bundle.label} is active. {DAEMON_RELOAD_NOTE}", err=as_json)

    errors = []
    for task in DEFAULT_MODELS:
        updater = ModelUpdater(task)
        try:
            if bundle := updater.install_pending(prepare_with_progress):
                typer.echo(
                    f"The model {bundle.label} passed the parity check and is in use. {DAEMON_RELOAD_NOTE}", err=as_json
                )
                delete_superseded_bundles(task, config)
        except BerryscopeError as error:
            errors.append(str(error))
        try:
            updater.revert_withdrawn(prepare_with_progress, print_reverted)
        except BerryscopeError as error:
            errors.append(str(error))
    return errors


def delete_superseded_bundles(task: Task, config: Path | None = None) -> None:
    from berryscope.deploy.installed import InstalledModels

    with suppress(BerryscopeError, OSError):  # an unreadable configuration may pin any bundle
        for label in InstalledModels(task).delete_superseded(_find_pinned_labels(task, config)):
            print_note(f"deleted the superseded bundle {label}")


def _write_rig_report(target: SyncTarget, config: Path | None) -> None:
    from berryscope.bundles.bundle import Bundle
    from berryscope.bundles.shipped import DEFAULT_MODELS
    from berryscope.deploy.fleet import RigReport, write_report
    from berryscope.deploy.keys import TrustedKeys
    from berryscope.deploy.updater import ModelUpdater

    if not TrustedKeys().list_ids():
        return
    report = RigReport(time=datetime.now(timezone.utc).replace(microsecond=0))
    for task in DEFAULT_MODELS:
        pinned = _find_pinned_labels(task, config)
        report.models[task] = pinned[0] if pinned else Bundle.open_for_task(None, task).label
        report.notes[task] = "its configuration sets the bundle" if pinned else ModelUpdater(task).describe_problem()
    write_report(target, report)


def _find_pinned_labels(task: Task, config: Path | None) -> list[str]:
    """Return the labels that `config` (default: BERRYSCOPE_CONFIG) and its cameras set in place of the active model."""
    if not (path := config or os.environ.get("BERRYSCOPE_CONFIG")):
        return []
    from berryscope.apps.service.configs import load_configs
    from berryscope.apps.service.models import find_pinned_labels

    return find_pinned_labels(load_configs(Path(path)).values(), task)
