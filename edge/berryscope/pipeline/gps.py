"""The device's position, from gpsd."""

import math
import threading
import time
from typing import Any

from berryscope.storage.log import Position

_MAX_FIX_AGE_S = 3.0
_RECONNECT_INTERVAL_S = 1.0
_READ_TIMEOUT_S = 30.0
_MODE_2D = 2


class GpsReceiver:
    """Reads gpsd on a background thread. A stale fix is withdrawn, never repeated."""

    def __init__(self, host: str, port: int) -> None:
        from gpsdclient import GPSDClient

        self._client = GPSDClient(host, port, timeout=_READ_TIMEOUT_S)
        self._address = f"{host}:{port}"
        self._fix: tuple[Position, float] | None = None
        self._connection_error: str | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._read_reports, name="gps", daemon=True).start()

    @property
    def position(self) -> Position | None:
        fix = self._fix
        return fix[0] if fix and time.monotonic() - fix[1] < _MAX_FIX_AGE_S else None

    @property
    def problem(self) -> str | None:
        if self.position:
            return None
        return self._connection_error or "the GPS has no fix; check the antenna and its view of the sky"

    def close(self) -> None:
        self._closed.set()

    def _read_reports(self) -> None:
        while not self._closed.is_set():
            try:
                for report in self._client.dict_stream(convert_datetime=False):
                    if self._closed.is_set():
                        break
                    self._connection_error = None
                    if report.get("class") == "TPV":
                        self._update_fix(report)
            except TimeoutError:
                pass  # gpsd sends nothing while it has no receiver
            except (OSError, ValueError) as error:
                cause = str(error).partition("\n")[0]
                self._connection_error = (
                    f"gpsd at {self._address} doesn't answer ({cause}); start it: systemctl start gpsd"
                )
            self._closed.wait(_RECONNECT_INTERVAL_S)
        self._client.close()

    def _update_fix(self, report: dict[str, Any]) -> None:
        lat, lon = report.get("lat", math.nan), report.get("lon", math.nan)
        if report.get("mode", 0) >= _MODE_2D and abs(lat) <= 90 and abs(lon) <= 180:
            self._fix = Position(lat=lat, lon=lon), time.monotonic()
