"""The reports that rigs write to a sync target, and which model each rig runs according to them."""

from typing import Any

from pydantic import AwareDatetime, BaseModel, ValidationError

from berryscope.bundles.manifest import Task
from berryscope.deploy import releases
from berryscope.storage.log.device import get_device_name
from berryscope.storage.sync.batch import BATCH_DIRECTORY
from berryscope.storage.sync.target import SyncTarget

_REPORT_DIRECTORY = "rigs"
_MAX_REPORT_BYTES = 100_000
_NO_REPORT = "no report: it runs Berryscope 0.2, trusts no key, or may not write to rigs/"


class RigReport(BaseModel):
    time: AwareDatetime | None = None
    models: dict[Task, str] = {}
    notes: dict[Task, str | None] = {}
    """Why the rig does not run the newest release that it has seen."""


def write_report(target: SyncTarget, report: RigReport) -> None:
    target.put_file(f"{_REPORT_DIRECTORY}/{get_device_name()}.json", report.model_dump_json().encode())


def list_rigs(target: SyncTarget) -> list[str]:
    """Return the names of the devices that have written a report or a batch to `target`."""
    reporters = [name.removesuffix(".json") for name, _ in target.list_entries(_REPORT_DIRECTORY)]
    senders = [name for name, is_directory in target.list_entries(BATCH_DIRECTORY) if is_directory]
    return sorted({name for name in (*reporters, *senders) if "." not in name})


def describe_rigs(target: SyncTarget) -> list[dict[str, Any]]:
    """Return the rows of `model status`: one per rig and task with releases."""
    tasks = releases.scan_target(target)[0] or ["detect"]
    history = {task: [signed.release for signed in releases.read_releases(target, task)] for task in tasks}
    report_paths, rows = target.list_files(_REPORT_DIRECTORY), []
    for rig in list_rigs(target):
        path = f"{_REPORT_DIRECTORY}/{rig}.json"
        try:
            report = RigReport.model_validate_json(
                target.read_file(path, _MAX_REPORT_BYTES) if path in report_paths else b""
            )
        except ValidationError:
            report = RigReport(notes=dict.fromkeys(tasks, _NO_REPORT))
        for task in tasks:
            release, withdrawn = releases.resolve_rollout(history[task], rig)
            model, expected = report.models.get(task), release.label if release else None
            state = "up to date" if expected in (None, model) else "differs"
            state = "unknown" if model is None else "withdrawn" if model in withdrawn else state
            row = {"rig": rig, "task": task, "model": model, "published": expected, "state": state}
            rows.append(row | {"reported": report.time and report.time.isoformat(), "note": report.notes.get(task)})
    return rows
