"""Rendering of the report as one HTML file with inline data, styles and scripts."""

import base64
import gc
import hashlib
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from pydantic_core import to_json

from berryscope.analysis.report.data import ReportSettings, build_report_data
from berryscope.storage.log.store import Store

_ECHARTS_SCRIPT = "echarts/echarts.common.min.js"
_SCRIPTS = (
    *("format", "components", "search", "groups", "curves", "map", "map_print"),
    *("overview", "tables", "plot", "rigs", "main"),
)
"""Concatenated in this order, so each script can use the definitions of the earlier ones."""


def render_report(store: Store, settings: ReportSettings) -> str:
    # This allocates many small objects and frees none. Cycle collection would take a third of the time.
    gc.disable()
    try:
        data = build_report_data(store, settings)
    finally:
        gc.enable()
    scripts = [_read_static_file(_ECHARTS_SCRIPT), "\n".join(_read_static_file(f"{name}.js") for name in _SCRIPTS)]
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    templates = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return templates.from_string(_read_static_file("page.html")).render(
        report=data,
        # Escaping "<" prevents a name from closing the script element.
        report_json=to_json(data).decode().replace("<", "\\u003c"),
        style=_read_static_file("page.css"),
        scripts=scripts,
        allowed_scripts=" ".join(f"'sha256-{digest}'" for digest in digests),
    )


def _read_static_file(name: str) -> str:
    return files("berryscope.analysis.report").joinpath(f"static/{name}").read_text(encoding="utf-8")
