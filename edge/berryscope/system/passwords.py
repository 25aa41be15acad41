"""Redaction of the credentials in a source URL or pipeline from names and messages."""

import re
from urllib.parse import quote, unquote

_REDACTED = "***"
# Greedy up to the last @, because people type passwords with @, / and spaces in them.
_LOGIN = re.compile(r"(?<=://).+(?=@)", re.DOTALL)
_MISTYPED_LOGIN = re.compile(r"(?<=:).+(?=@)", re.DOTALL)
_NAMED_SECRET = re.compile(
    r"""((?:pass|pw|token|secret|key(?!-)|auth|sig)[\w-]{0,12}\s*=\s*)("[^"]*"|'[^']*'|[^\s&]+)""", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"(\w+://[^:/@]*:)(?!\d+/)(.*)(@[^@]*)", re.DOTALL)


def redact_source(source: str) -> str:
    """Replace the login in `source`, and the value of any key named like a password or token, with ***."""
    return _NAMED_SECRET.sub(rf"\1{_REDACTED}", _select_login_pattern(source).sub(_REDACTED, source))


def redact_message(message: str, source: str) -> str:
    """Replace the secrets of `source` in `message`, which may quote them in part, URL-encoded or decoded."""
    secrets = [login.split(":", 1)[-1] for login in _select_login_pattern(source).findall(source)]
    secrets += [value.strip("\"'") for _, value in _NAMED_SECRET.findall(source)]
    message = _LOGIN.sub(_REDACTED, message)
    for secret in filter(None, secrets):
        for variant in (secret, unquote(secret), quote(secret, safe="%")):
            message = message.replace(variant, _REDACTED)
    return message


def escape_password(url: str) -> str:
    """Percent-encode the password in `url`, since characters such as @, / and # would end the authority."""
    parts = _URL_PASSWORD.fullmatch(url)
    return parts[1] + quote(parts[2], safe="%") + parts[3] if parts else url


def _select_login_pattern(source: str) -> re.Pattern[str]:
    return _LOGIN if "://" in source else _MISTYPED_LOGIN
