"""The page's HTTP server and JSON API."""

import gzip
import logging
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from typing import Any, Literal

from flask import Flask, Response, abort, request
from pydantic import BaseModel, Field, ValidationError
from waitress import create_server, wasyncore
from werkzeug.exceptions import HTTPException

from berryscope.apps.handheld.access import add_access_control
from berryscope.apps.handheld.address import add_token, get_page_token, list_page_urls, show_qr_code
from berryscope.apps.handheld.corrections import ConflictAction
from berryscope.apps.handheld.results import Json
from berryscope.apps.handheld.rig import RigController
from berryscope.apps.handheld.settings import PageSection
from berryscope.errors import BerryscopeError, format_user_error, format_validation_error
from berryscope.tables.names import MAX_NAME_LENGTH, Name
from berryscope.tables.spreadsheets import MAX_FILE_BYTES

_THREAD_COUNT = 8
_MAX_JSON_BYTES = 4096
_MIN_GZIP_BYTES = 4096
_MAX_BODY_BYTES = MAX_FILE_BYTES + 65536  # a plot list plus multipart overhead
_logger = logging.getLogger(__name__)


class _SelectPlotRequest(BaseModel):
    id: Name
    walk: Literal["end", "carry_on"] | None = None


class _PassRequest(BaseModel):
    side: Name | None
    discard: bool = False


class _CaptureRequest(BaseModel):
    plot: Name
    replaces: Name | None = None
    request: Name | None = None


class _CorrectionRequest(BaseModel):
    id: Name
    void: bool | None = None
    plot: Name | None = None
    side: Name | None = None
    on_conflict: ConflictAction | None = None


class _ResumeRequest(BaseModel):
    resume: bool


class _RoundRequest(BaseModel):
    since: date


class _PlotListQuery(BaseModel):
    q: str = Field(default="", max_length=MAX_NAME_LENGTH)
    show: Literal["all", "todo", "unfinished"] = "all"
    start: int | None = Field(default=None, ge=0)


@contextmanager
def serve_page(rig: RigController, page: PageSection) -> Iterator[list[str]]:
    """Serve the page on a background thread, and yield its URLs."""
    token, connections = get_page_token(page), dict[int, Any]()
    try:
        family = socket.AF_INET6 if ":" in page.host else socket.AF_INET
        listener = socket.create_server((page.host, page.port), family=family, dualstack_ipv6=page.host == "::")
    except OSError as error:
        raise BerryscopeError(
            f"the page can't listen on {page.host}:{page.port} ({error.strerror}); change host or port under [page]"
        ) from error
    app, limits = create_flask_app(rig, token), {"threads": _THREAD_COUNT, "max_request_body_size": _MAX_BODY_BYTES}
    server = create_server(app, connections, sockets=[listener], **limits)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    threading.Thread(target=server.run, name="page", daemon=True).start()
    urls = list_page_urls(page, listener.getsockname()[1])
    _logger.info("The page is at %s", " and ".join(urls))
    if token and sys.stderr.isatty():
        show_qr_code(add_token(urls[0], token))
    elif token:  # keep the token out of the journal
        _logger.info("It needs the token in the QR code that `berryscope status --qr` shows")
    try:
        yield urls
    finally:
        server.trigger.pull_trigger(lambda: wasyncore.close_all(connections))


def create_flask_app(rig: RigController, token: str | None) -> Flask:
    app = Flask(__name__)
    add_access_control(app, token)

    @app.get("/")
    def get_index() -> Response:
        return app.send_static_file("index.html")

    _add_get_routes(app, rig)
    _add_post_routes(app, rig)
    app.after_request(_compress_response)
    app.register_error_handler(Exception, _handle_error)
    return app


def _add_get_routes(app: Flask, rig: RigController) -> None:
    @app.get("/api/state")
    def get_state() -> Json:
        return rig.get_state(request.args.get("request"))

    @app.get("/api/live.jpg")
    def get_live_image() -> Response:
        if not (frame := rig.viewfinder.render_live_image(request.args.get("after", -1, type=int))):
            return Response(status=204)
        return Response(frame[1], mimetype="image/jpeg", headers={"X-Frame": str(frame[0])})

    @app.get("/api/plots")
    def list_plots() -> Json:
        query = _PlotListQuery.model_validate(request.args.to_dict())
        return rig.results.list_plots(query.q, query.show, query.start, rig.plot)

    @app.get("/api/plot")
    def get_plot() -> Json:
        return rig.results.get_plot_items(request.args["id"])

    @app.get("/api/item")
    def get_item() -> Json:
        return rig.results.get_item(request.args["id"])

    @app.get("/api/picture.jpg")
    def get_overlay() -> Response:
        overlay = rig.get_overlay(request.args["id"]) or abort(404, "The log holds no picture of this.")
        return Response(overlay, mimetype="image/jpeg")

    @app.get("/api/results.csv")
    def export_csv() -> Response:
        headers = {"Content-Disposition": f"attachment; filename=berryscope-{date.today()}.csv"}
        return Response(rig.results.export_csv().encode("utf-8-sig"), mimetype="text/csv", headers=headers)


def _add_post_routes(app: Flask, rig: RigController) -> None:
    """Each route responds with the rig's new state."""

    @app.post("/api/plots")
    def import_plots() -> Json:
        upload = request.files["list"]
        rig.import_list(upload.read(), upload.filename or "the plot list")
        return rig.get_state()

    @app.post("/api/plot")
    def select_plot() -> Json:
        body = _SelectPlotRequest.model_validate_json(_read_body())
        return rig.select_plot(body.id, body.walk) | rig.get_state()

    @app.post("/api/walk")
    def start_or_end_pass() -> Json:
        body = _PassRequest.model_validate_json(_read_body())
        return rig.start_or_end_pass(body.side, body.discard) | rig.get_state()

    @app.post("/api/capture")
    def capture_still() -> Json:
        body = _CaptureRequest.model_validate_json(_read_body())
        rig.capture_still(body.plot, body.replaces, body.request)
        return rig.get_state(body.request)

    @app.post("/api/correct")
    def correct_item() -> Json:
        body = _CorrectionRequest.model_validate_json(_read_body())
        changes = body.model_dump(exclude={"id", "on_conflict"}, exclude_none=True)
        return rig.correct_item(body.id, changes, body.on_conflict) | rig.get_state()

    @app.post("/api/resume")
    def request_resume() -> Json:
        rig.request_resume(_ResumeRequest.model_validate_json(_read_body()).resume)
        return rig.get_state()

    @app.post("/api/round")
    def start_round() -> Json:
        rig.start_round(_RoundRequest.model_validate_json(_read_body()).since)
        return rig.get_state()


def _read_body() -> bytes:
    request.max_content_length = _MAX_JSON_BYTES
    return request.get_data()


def _compress_response(response: Response) -> Response:
    """Gzip large JSON responses. A plot list shrinks to a tenth, which matters on slow Wi-Fi."""
    if response.is_json and len(response.data) > _MIN_GZIP_BYTES and "gzip" in request.accept_encodings:
        response.data, response.content_encoding = gzip.compress(response.data, compresslevel=1), "gzip"
    return response


def _handle_error(error: Exception) -> Response:
    """Return `error` as plain text, which the page displays verbatim."""
    if isinstance(error, HTTPException):
        text, status = error.description, error.code
    elif isinstance(error, ValidationError):
        text, status = format_validation_error(error), 400
    elif text := format_user_error(error):
        status = 409
    else:
        _logger.error("%s failed", request.path, exc_info=error)
        text, status = "The rig met an error of its own. Its journal has the details.", 500
    return Response(text, status, mimetype="text/plain")
