"""Access control: loopback clients or token holders only, with CSRF and DNS rebinding protection."""

import hmac
from urllib.parse import urlsplit

from flask import Flask, Response, abort, redirect, request
from werkzeug.wrappers import Response as BaseResponse

from berryscope.apps.handheld.address import is_loopback

_COOKIE = "berryscope_token"
_COOKIE_MAX_AGE_DAYS = 400
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_UNAUTHORIZED_MESSAGE = "Scan this rig's QR code to open its page. `berryscope status --qr` shows the code."


def add_access_control(app: Flask, token: str | None) -> None:
    def is_valid_token(candidate: str) -> bool:
        return token is not None and hmac.compare_digest(candidate.encode(), token.encode())

    @app.before_request
    def authorize_request() -> BaseResponse | None:
        if token is None:
            # After DNS rebinding, the Host header still has the other site's name.
            if not is_loopback(urlsplit(request.host_url).hostname or ""):
                abort(403, "Open this page as localhost, or set a token in the configuration's [page] section.")
        elif request.method == "GET" and is_valid_token(request.args.get("token", "")):
            response = redirect("/", 303)  # removes the token from the address bar
            response.set_cookie(_COOKIE, token, max_age=_COOKIE_MAX_AGE_DAYS * 86400, httponly=True, samesite="Lax")
            return response
        elif not is_valid_token(request.cookies.get(_COOKIE, "")):
            abort(401, _UNAUTHORIZED_MESSAGE)
        # A browser lets another origin set this header only after a preflight, which is never granted.
        if request.method != "GET" and "X-Berryscope" not in request.headers:
            abort(403, "Changes need the header X-Berryscope.")
        if request.origin is not None and request.origin.partition("://")[2] != request.host:
            abort(403, "Requests from other sites are refused.")
        return None

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        return response
