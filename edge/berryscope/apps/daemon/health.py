"""The daemon's health message, for MQTT, the web page, systemd and `berryscope status`."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from berryscope.apps.daemon.model_watcher import ModelWatcher
from berryscope.camera import FLAWS
from berryscope.pipeline import Stream
from berryscope.pipeline.events import build_message, format_timestamp
from berryscope.pipeline.gps import GpsReceiver
from berryscope.reasons import REASONS
from berryscope.storage.log import FieldLog, count_unsynced_quarantined

if TYPE_CHECKING:
    from berryscope.apps.daemon.mqtt import MqttBridge

THROTTLING_TEMPERATURE_C = 80.0
THERMAL_ZONES = Path("/sys/class/thermal")
_STALL_TIMEOUT_S = 30.0
_PROBLEMS_BY_REASON = {
    "too_small": ("size", "the berries are too small to count well"),
    "capped": ("size", "there are more berries in view than the model can list"),
}


class HealthProblem(NamedTuple):
    part: str
    message: str
    serious: bool = False
    """Whether berries are being missed or records are at risk."""


def read_temperature_c(zones: Path = THERMAL_ZONES) -> float | None:
    """Return the highest temperature among the sysfs thermal `zones` in °C, or None if none is readable."""
    readings = []
    for zone in zones.glob("thermal_zone*"):
        with suppress(OSError, ValueError, TypeError):  # a Jetson's powered-down zones fail to read
            if (zone / "type").read_text().strip() != "PMIC-Die":  # this sensor always reads 100 °C
                readings.append(int((zone / "temp").read_bytes()) / 1000)
    return round(max(readings), 1) if readings else None


def describe_overheating(temperature: float | None) -> str | None:
    is_hot = temperature is not None and temperature >= THROTTLING_TEMPERATURE_C
    return f"the device is at {temperature:.0f} °C and slows down; shade it or add a fan" if is_hot else None


class HealthMonitor:
    """Builds health reports without taking a pipeline or log lock, so that it can report a hang in either."""

    def __init__(
        self, stream: Stream, log: FieldLog, watcher: ModelWatcher, gps: GpsReceiver | None, mqtt: MqttBridge | None
    ) -> None:
        self._stream, self._log, self._model_watcher, self._gps, self._mqtt = stream, log, watcher, gps, mqtt
        self._start_time = time.monotonic()
        self.page_urls: list[str] = []

    def build_report(self) -> dict[str, Any]:
        stream, metrics, temperature = self._stream, self._stream.metrics, read_temperature_c()
        problems = sorted(self._find_problems(temperature), key=lambda problem: not problem.serious)
        camera = "down" if metrics.outage else "up" if metrics.frame_count or stream.camera.stills else "starting"
        state = "degraded" if problems else "ok"
        state = "bad" if problems and problems[0].serious else "starting" if camera == "starting" else state
        return build_message(
            "health",
            device=self._log.device,
            time=format_timestamp(time.time()),
            uptime_s=round(time.monotonic() - self._start_time),
            state=state,
            problems=[problem._asdict() for problem in problems],
            camera={"name": stream.camera_name, "source": stream.camera.name, "state": camera},
            **metrics.to_json(),
            **stream.detector.provenance,
            next_model=pending.provenance["model"] if (pending := stream.next_detector) else None,
            so_far=stream.running_summary.to_dict(),
            temperature_c=temperature,
            log={"folder": str(self._log.directory), **self._log.health.to_json()},
            position=self._gps and self._gps.position,
            mqtt=self._mqtt and {"connected": self._mqtt.is_connected, "dropped": self._mqtt.dropped_count},
            page=self.page_urls,
        )

    def _find_problems(self, temperature: float | None) -> Iterator[HealthProblem]:
        metrics, log = self._stream.metrics, self._log.health
        if (idle_s := time.monotonic() - metrics.last_progress) > _STALL_TIMEOUT_S:
            yield HealthProblem("pipeline", f"no frame has been processed for {idle_s:.0f} s; restart the daemon", True)
        if outage := metrics.outage:
            yield HealthProblem("camera", outage.reason, serious=not self._stream.camera.stills)
        else:
            yield from self._find_counting_problems()
        for problem in log.problems:
            yield HealthProblem("log", problem, serious=not log.writable)
        problems_by_part = {
            "model": self._model_watcher.problem,
            "temperature": describe_overheating(temperature),
            "gps": self._gps and self._gps.problem,
            "mqtt": self._mqtt and self._mqtt.problem,
        }
        yield from (HealthProblem(part, problem) for part, problem in problems_by_part.items() if problem)

    def _find_counting_problems(self) -> Iterator[HealthProblem]:
        metrics = self._stream.metrics
        if not metrics.is_tracking:
            description = f"tracking is lost, so IDs and counts are unreliable; {REASONS['lost_tracking'].remedy}"
            yield HealthProblem("tracking", description, serious=self._stream.running_summary.id is not None)
        if problem := self._stream.planner.problem:
            yield HealthProblem("picking", f"no picks are offered: {problem}")
        for reason in metrics.persistent_quality_flags:
            if reason in FLAWS:
                yield HealthProblem("pictures", FLAWS[reason])
            elif reason in _PROBLEMS_BY_REASON:
                part, description = _PROBLEMS_BY_REASON[reason]
                yield HealthProblem(part, f"{description}; {REASONS[reason].remedy}")


def get_free_bytes(directory: Path) -> int:
    """Return the free space on the file system of `directory`, or of its nearest existing parent."""
    directory = directory.absolute()
    return shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free


def build_stopped_report(log_directory: Path) -> dict[str, Any]:
    """Return the health message for a log on which no daemon is running."""
    problems = [HealthProblem("daemon", "no daemon runs on this log; start `berryscope run` or the service", True)]
    if unsynced := sum(count_unsynced_quarantined(log_directory).values()):
        problems.append(HealthProblem("log", f"{unsynced} records of a corrupt log are unsent; run `berryscope sync`"))
    return build_message(
        "health",
        state="stopped",
        problems=[problem._asdict() for problem in problems],
        temperature_c=read_temperature_c(),
        log={"folder": str(log_directory), "free_bytes": get_free_bytes(log_directory), "stranded": unsynced},
    )
