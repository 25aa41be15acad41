"""HTTP client for a BrAPI v2 server."""

import json
import os
import re
from datetime import datetime
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.system.passwords import redact_source

TOKEN_VARIABLE = "BRAPI_TOKEN"
MAX_RESPONSE_BYTES = 200_000_000
MAX_PAGES = 2000
_PAGE_SIZE = 1000
_TIMEOUT_S = 300
"""Breedbase can take minutes to respond to a large request."""
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class _BrapiModel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, coerce_numbers_to_str=True)


class _ObservationLevel(_BrapiModel):
    level_name: str | None = None
    level_code: str | None = None


class _ObservationUnitPosition(_BrapiModel):
    observation_level: _ObservationLevel | None = None
    position_coordinate_x: str | None = None
    position_coordinate_y: str | None = None


class ObservationUnit(_BrapiModel):
    """A plot, plant or other unit of a study."""

    id: str = Field(alias="observationUnitDbId")
    name: str | None = Field(None, alias="observationUnitName")
    germplasm_name: str | None = None
    position: _ObservationUnitPosition | None = Field(None, alias="observationUnitPosition")

    @property
    def level(self) -> _ObservationLevel:
        return (self.position and self.position.observation_level) or _ObservationLevel()

    @property
    def is_plot(self) -> bool:
        return (self.level.level_name or "plot").lower() == "plot"

    @property
    def number(self) -> str | None:
        return self.level.level_code if self.is_plot else None


class ObservationVariable(_BrapiModel):
    id: str = Field(alias="observationVariableDbId")
    name: str | None = Field(None, alias="observationVariableName")
    synonyms: list[str | None] | None = None


class ServerObservation(_BrapiModel):
    id: str = Field(alias="observationDbId")
    unit: str | None = Field(None, alias="observationUnitDbId")
    variable: str | None = Field(None, alias="observationVariableDbId")
    time: datetime | str | None = Field(None, alias="observationTimeStamp", union_mode="left_to_right")
    value: str | None = None
    collector: str | None = None
    additional_info: Any = None

    def get_info(self, name: str) -> object:
        return self.additional_info.get(name) if isinstance(self.additional_info, dict) else None


_ModelT = TypeVar("_ModelT", ObservationUnit, ObservationVariable, ServerObservation)


class _NoRedirectHandler(HTTPRedirectHandler):
    """A redirect would send the token to another URL, and turn a POST into a GET that stores nothing."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class BrapiClient:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            raise BerryscopeError(
                f"{redact_source(url)}: is not a valid server URL; pass one such as https://breeding.example/brapi/v2, "
                f"and put your token in {TOKEN_VARIABLE}"
            )
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/brapi/v2')}/brapi/v2"
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip().removeprefix("Bearer ")
        if not re.fullmatch(r"[!-~]*", self._token):
            raise BerryscopeError(f"{TOKEN_VARIABLE}: contains spaces or non-ASCII characters; copy the token again")
        if self._token and parts.scheme == "http" and parts.hostname not in _LOOPBACK_HOSTS:
            raise BerryscopeError(f"{self.url}: would send the token unencrypted; use https://")

    def fetch_units(self, study: str) -> list[ObservationUnit]:
        if units := self._fetch_all_pages(ObservationUnit, "observationunits", studyDbId=study):
            return units
        raise BerryscopeError(f"--study {study}: has no plots on {self.url}; pass the study's id, not its name")

    def fetch_variables(self) -> list[ObservationVariable]:
        return self._fetch_all_pages(ObservationVariable, "variables")

    def fetch_observations(self, study: str) -> list[ServerObservation]:
        return self._fetch_all_pages(ServerObservation, "observations", studyDbId=study)

    def create_observations(self, observations: list[dict[str, Any]]) -> None:
        self._send_request("POST", "observations", observations)

    def update_observations(self, observations: dict[str, dict[str, Any]]) -> None:
        self._send_request("PUT", "observations", observations)

    def _fetch_all_pages(self, model_type: type[_ModelT], path: str, **filters: str) -> list[_ModelT]:
        """Fetch until a page is empty: BrAPI's totals are optional, and some servers compute them wrongly."""
        by_id: dict[str, _ModelT] = {}
        is_at_stated_end, total_count = False, 0
        for page in range(MAX_PAGES):
            query = urlencode({**filters, "page": page, "pageSize": _PAGE_SIZE})
            try:
                response = self._send_request("GET", f"{path}?{query}")
                items = [model_type.model_validate(item) for item in response["result"]["data"] or []]
                paging = response["metadata"].get("pagination") or {}
                total_count, page_count = (int(paging.get(key) or 0) for key in ("totalCount", "totalPages"))
            except (BerryscopeError, LookupError, TypeError, ValueError, AttributeError) as error:
                is_rejection = isinstance(error.__cause__, HTTPError) and error.__cause__.code in (400, 404, 416)
                if is_at_stated_end and (total_count or is_rejection):  # some servers reject a page past the end
                    return list(by_id.values())
                if isinstance(error, BerryscopeError):
                    raise
                cause = format_validation_error(error) if isinstance(error, ValidationError) else "no list of results"
                raise BerryscopeError(f"{self.url}/{path}: is not BrAPI v2 ({cause}); check the URL") from error
            previous_count = len(by_id)
            by_id |= {item.id: item for item in items}
            is_last_page = page + 1 >= page_count and len(items) != _PAGE_SIZE
            is_at_stated_end = len(by_id) >= total_count if total_count else is_last_page
            if not items or (len(by_id) == previous_count and is_at_stated_end):
                return list(by_id.values())
            if len(by_id) == previous_count and page > 1:  # a server that counts from 1 repeats only its first page
                raise BerryscopeError(
                    f"{self.url}/{path}: repeats a page after {len(by_id)} items; report it to its owner"
                )
        raise BerryscopeError(f"{self.url}/{path}: has over {MAX_PAGES} pages; use a smaller study")

    def _send_request(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        endpoint = f"{self.url}/{path.partition('?')[0]}"
        headers = {"Accept": "application/json", "Content-Type": "application/json"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        content = None if body is None else json.dumps(body).encode()
        try:
            request = Request(f"{self.url}/{path}", content, headers, method=method)
            with build_opener(_NoRedirectHandler).open(request, timeout=_TIMEOUT_S) as stream:
                text = stream.read(MAX_RESPONSE_BYTES)
        except HTTPError as error:
            with error:
                raise BerryscopeError(
                    f"{endpoint}: returned HTTP {error.code}; {self._suggest_remedy(error)}"
                ) from error
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            raise BerryscopeError(f"{endpoint}: is unreachable ({cause}); check the URL, and try again") from error
        if (response := _parse_response(text)) is None:
            raise BerryscopeError(f"{endpoint}: did not return BrAPI JSON; check the URL and {TOKEN_VARIABLE}")
        # Breedbase and BMS can reject a request with HTTP 200, and report that only in the metadata.
        if message := self._get_error_message(response):
            raise BerryscopeError(f"{endpoint}: rejected the request ({message}); correct that, and try again")
        return response

    def _suggest_remedy(self, error: HTTPError) -> str:
        if error.code in (401, 403):
            return f"put a token with permission to read and add observations in {TOKEN_VARIABLE}"
        if 300 <= error.code < 400:
            return f"it redirects to {error.headers.get('Location', '').partition('?')[0]!r}, so pass that URL"
        message = self._get_error_message(_parse_response(error.read(MAX_RESPONSE_BYTES)) or {"metadata": {}})
        return f"server message: {message}" if message else "check the URL and the study"

    def _get_error_message(self, response: dict[str, Any]) -> str:
        statuses = [status for status in response["metadata"].get("status") or [] if isinstance(status, dict)]
        errors = [status for status in statuses if str(status.get("messageType")).upper() == "ERROR"]
        text = " ".join(str(status.get("message") or "no message") for status in errors)
        text = text.replace(self._token, "***") if self._token else text
        return "".join(filter(str.isprintable, " ".join(text.split())))[:400]


def _parse_response(text: bytes) -> dict[str, Any] | None:
    try:
        response = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return response if isinstance(response, dict) and isinstance(response.get("metadata"), dict) else None
