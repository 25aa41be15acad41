"""`berryscope status`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from berryscope.apps.cli.console import create_app, print_json, print_table
from berryscope.apps.cli.options import CameraNameOption, ConfigOption, JsonOption
from berryscope.apps.cli.selection import LogOption
from berryscope.errors import BerryscopeError

if TYPE_CHECKING:
    from berryscope.apps.daemon.config import Config

app = create_app()


@app.command()
def status(
    log: LogOption = None,
    config: ConfigOption = None,
    camera: CameraNameOption = None,
    as_json: JsonOption = False,
    qr: Annotated[bool, typer.Option("--qr", help="Show the QR code that opens the handheld page.")] = False,
    qr_file: Annotated[Path | None, typer.Option(help="Save the QR code as .png, .svg or .pdf.")] = None,
) -> None:
    """Show each daemon's health, frame rate, temperature and disk usage. Exit status 1 if stopped or bad."""
    from berryscope.apps.daemon.config import load_config
    from berryscope.apps.daemon.health import build_stopped_report
    from berryscope.apps.daemon.status import query_daemons
    from berryscope.apps.service.layout import SERVICE_LOG
    from berryscope.system import paths

    settings = load_config(config).with_options(camera=camera, log=log)
    directories = [settings.log.folder] if settings.log.folder else [paths.get_default_log_directory(), SERVICE_LOG]
    running = (query_daemons(directory, settings.camera.name) for directory in directories)
    reports = next(filter(None, running), None) or [build_stopped_report(directories[0])]
    if qr or qr_file:
        page_report = next((report for report in reports if report.get("page")), reports[0])
        return _show_page_qr_code(settings, page_report, qr_file)
    for report in reports:
        if as_json:
            print_json(report)
        else:
            print_table(("Health", report["state"]), [row for row in _format_health_rows(report) if row[1] is not None])
    if any(report["state"] in ("stopped", "bad") for report in reports):
        raise typer.Exit(1)


def _format_health_rows(report: dict[str, Any]) -> list[tuple[str, object]]:
    from berryscope.reasons import describe_reasons

    log, temperature = report["log"], report["temperature_c"]
    rows: list[tuple[str, object]] = [("Problem", problem["message"]) for problem in report["problems"]]
    if report["state"] != "stopped":
        camera, summary, position, mqtt = (report[part] for part in ("camera", "so_far", "position", "mqtt"))
        plot_label = ", ".join(filter(None, (summary["plot"], summary["side"]))) or "no plot named"
        # Use `get`: until it is restarted, the daemon may be the previous release, without these keys.
        camera_name = f"{camera['name']} ({camera['source']})" if camera.get("name") else camera["source"]
        rows += [
            ("Device", f"{report['device']}, running for {report['uptime_s'] // 60} min"),
            ("Camera", f"{camera_name}: {camera['state']}; gaps so far: {report['gaps']}"),
            ("Model", f"{report['model']} on {report['backend']} ({report['precision']})"),
            ("Next model", report.get("next_model") and f"{report['next_model']}, when this pass ends"),
            ("Rate", f"{report['fps']} frames/s; {report['frames']} done, {report['dropped']} dropped"),
            ("Time", report["age_ms"] and f"{report['inference_ms']} ms to detect, {report['age_ms']} ms from capture"),
            ("Pass", f"{plot_label}: {sum(summary['counts'].values())} berries" if summary["pass_id"] else "none"),
            ("Partial", describe_reasons(summary.get("partial", ())) or None),
            ("Position", position and f"{position['lat']:.6f}, {position['lon']:.6f}"),
            ("MQTT", mqtt and f"{'connected' if mqtt['connected'] else 'down'}, {mqtt['dropped']} messages dropped"),
            ("Page", " ".join(report["page"]) or None),
        ]
    sizes = {"free": log["free_bytes"], "in the log": log.get("used_bytes")}
    disk = ", ".join(f"{size / 1e6:,.0f} MB {label}" for label, size in sizes.items() if size is not None)
    rows.append(("Temperature", "no sensor" if temperature is None else f"{temperature} °C"))
    return [*rows, ("Disk", disk or None), ("Field log", log["folder"])]


def _show_page_qr_code(settings: Config, report: dict[str, Any], output_path: Path | None) -> None:
    from urllib.parse import urlsplit

    from berryscope.apps.handheld.address import add_token, get_page_token, list_page_urls, show_qr_code

    if not settings.page:
        raise BerryscopeError("no page is configured; pass a --config file with a [page] section, or use sudo")
    port = urlsplit(report["page"][0]).port if report.get("page") else None
    token = get_page_token(settings.page)
    urls = [add_token(address, token) for address in list_page_urls(settings.page, port or settings.page.port)]
    show_qr_code(urls[0], output_path)
    print("\n".join(urls))
