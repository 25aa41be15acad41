"""The page's URLs, access token and QR code."""

import os
import secrets
import socket
import sys
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlencode

from berryscope.apps.handheld.settings import PageSection
from berryscope.errors import BerryscopeError
from berryscope.system import paths
from berryscope.system.files import fsync_path


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def get_page_token(page: PageSection) -> str | None:
    """Return the configured token, else None on loopback, else one generated once so that QR codes stay valid."""
    if page.token:
        return page.token.get_secret_value()
    if is_loopback(page.host):
        return None
    path = paths.get_home_directory() / "page-token"
    if path.exists() and (token := path.read_text().strip()):
        return token
    token = secrets.token_urlsafe(16)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
        file.write(token)
    fsync_path(path)
    return token


def list_page_urls(page: PageSection, port: int) -> list[str]:
    """Return the URLs without the token. A wildcard host has one per network interface, Wi-Fi first."""
    hosts = [page.host]
    if page.host in ("0.0.0.0", "::"):
        import ifaddr

        adapters = sorted(ifaddr.get_adapters(), key=lambda adapter: not adapter.name.startswith(("wl", "ap", "uap")))
        addresses = [str(ip.ip) for adapter in adapters for ip in adapter.ips if ip.is_IPv4]
        hosts = [host for host in addresses if not is_loopback(host)] or [f"{socket.gethostname()}.local"]
    return [f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/" for host in hosts]


def add_token(url: str, token: str | None) -> str:
    return f"{url}?{urlencode({'token': token})}" if token else url


def show_qr_code(url: str, output_path: Path | None = None) -> None:
    """Print the QR code of `url` to stderr, or save it to `output_path` (.png, .svg or .pdf)."""
    import segno

    code = segno.make_qr(url, error="m")
    if output_path is None:
        code.terminal(sys.stderr, compact=True)
    elif output_path.suffix.lower() in (".png", ".svg", ".pdf"):
        code.save(str(output_path), scale=10, light="white")
    else:
        raise BerryscopeError(f"{output_path}: unsupported QR code format; expected .png, .svg or .pdf")
