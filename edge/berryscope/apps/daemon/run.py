"""Start-up, supervision and time-bounded shutdown of the daemon's components."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from datetime import date
from functools import partial
from typing import Any

from berryscope.apps.daemon.commands import CommandExecutor, add_json_pose
from berryscope.apps.daemon.config import Config
from berryscope.apps.daemon.health import HealthMonitor
from berryscope.apps.daemon.model_watcher import ModelWatcher
from berryscope.apps.daemon.notify import notify_systemd
from berryscope.apps.daemon.status import serve_health
from berryscope.camera import Camera, load_camera_profile
from berryscope.errors import BerryscopeError
from berryscope.inference.detector import Detector
from berryscope.phenotype import Phenotyper
from berryscope.pipeline import Event, PassSettings, Stream, TransformBuffer, stream
from berryscope.pipeline.gps import GpsReceiver
from berryscope.profile import Profile
from berryscope.storage.log import FieldLog

_POLL_INTERVAL_S = 0.05
_HEALTH_INTERVAL_S = 1.0
_DRAIN_TIMEOUT_S = 0.8  # plus the camera and broker timeouts, this keeps shutdown under 2 s when all three hang
_COMMIT_TIMEOUT_S = 5.0  # longer, because saving records matters more than a fast shutdown
_CLIP_SIGNAL = getattr(signal, "SIGUSR1", None)  # Windows has none
_LIVE_ONLY_HEALTH_PARTS = ("tracking", "pictures", "size")  # for a file, the pass summary reports these
_logger = logging.getLogger(__name__)


class Daemon:
    """Owns the stream, log, MQTT client and web page. Use as a context manager, on the main thread."""

    def __init__(
        self,
        config: Config,
        plot: str | None = None,
        side: str | None = None,
        *,
        date: date | None = None,
        every_frame: bool = True,
        camera: Camera | None = None,
    ) -> None:
        """`camera`, if passed, replaces the configured source."""
        self._config, self._plot, self._side, self._date, self._camera = config, plot, side, date, camera
        self._every_frame = every_frame or bool(config.mqtt or config.page or config.clips)
        self._clip_requested = False
        self.commands, self.transforms = CommandExecutor(config.camera.name), TransformBuffer()
        self.listeners: list[Callable[[Event], None]] = []
        self.health_listeners: list[Callable[[dict[str, Any]], None]] = []
        self._reported_parts: set[str] = set()
        self.stop_signal: int | None = None

    def __enter__(self) -> Daemon:
        with ExitStack() as stack:
            self._start_components(stack)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._exit_stack.__exit__(*exc_info)

    def _start_components(self, stack: ExitStack) -> None:
        config, model = self._config, self._config.model
        source, name = self._camera or config.camera.source, config.camera.name
        if source is None:
            raise BerryscopeError("no camera source; pass --source, or set [camera] source in the --config file")
        profile = load_camera_profile(source, config.camera.settings)
        watcher = ModelWatcher(lambda: Detector(model.bundle, model.backend, model.precision, model.min_score, profile))
        stack.callback(lambda: None if self.stop_signal else watcher.close())  # a hung model would block
        phenotyper = _open_phenotyper(config, profile)

        for signal_number in filter(None, (signal.SIGTERM, signal.SIGINT, _CLIP_SIGNAL)):
            stack.callback(signal.signal, signal_number, signal.signal(signal_number, self._on_signal))
        self.log = FieldLog(config.log.folder, config.log, exclusive=True, camera=name)
        stack.callback(self._close_log)
        gps = stack.enter_context(closing(GpsReceiver(config.gps.host, config.gps.port))) if config.gps else None
        self.stream: Stream = stream(
            source,
            plot=self._plot,
            side=self._side,
            log=self.log,
            detector=watcher.detector,
            camera=config.camera.settings,
            passes=_resolve_pass_settings(config),
            locate=(lambda: gps.position) if gps else None,
            date=self._date,
            every_frame=self._every_frame,
            clip_seconds=config.clips.seconds if config.clips else 0,
            picking=config.picking,
            transforms=self.transforms,
        ).__enter__()
        stack.callback(self._close_stream)
        for warning in self.stream.warnings:
            _logger.warning("%s", warning)
        stack.enter_context(closing(self.commands)).stream = self.stream
        if model.bundle is None and self.stream.camera.live:
            watcher.watch_detector(self.stream)

        mqtt = None
        if config.mqtt:
            from berryscope.apps.daemon.mqtt import MqttBridge

            picking = config.picking
            add_pose = (
                partial(add_json_pose, self.transforms, picking.robot_frame) if picking.is_pose_streamed else None
            )
            mqtt = MqttBridge(config.mqtt, self.log.device, name, self.log.directory, self.commands.submit, add_pose)
            stack.enter_context(closing(mqtt))
            self.listeners.append(mqtt.publish_event)
            self.health_listeners.append(mqtt.publish_health)
        self.health = HealthMonitor(self.stream, self.log, watcher, gps, mqtt)
        if config.page:
            from berryscope.apps.handheld.rig import RigController
            from berryscope.apps.handheld.server import serve_page

            rig = RigController(config.page, self.stream, self.log, phenotyper)
            self.listeners.append(rig.handle_event)
            self.health_listeners.append(rig.handle_health)
            self.health.page_urls = stack.enter_context(serve_page(rig, config.page))
            if phenotyper and config.page.hppem_bundle is None:
                watcher.watch_model("segment", lambda: setattr(rig, "phenotyper", _open_phenotyper(config, profile)))
        stack.enter_context(serve_health(self.log.directory, name, self.health.build_report))

    def run(self, on_event: Callable[[Event], None]) -> None:
        """Block until the source ends or a signal arrives. SIGINT finishes the pass; SIGTERM leaves it resumable."""
        future: Future[None] = Future()
        threading.Thread(target=self._dispatch_events, args=(on_event, future), name="events", daemon=True).start()
        notify_systemd("READY=1")
        metrics, last_check = self.stream.metrics, time.monotonic()
        alarm_state = metrics.outage, metrics.is_tracking
        while not self.stop_signal and not wait([future], _POLL_INTERVAL_S).done:
            if self._clip_requested:
                self._clip_requested = False
                self.commands.submit(b'{"command": "save_clip"}')
            is_due = time.monotonic() - last_check >= _HEALTH_INTERVAL_S
            if is_due or alarm_state != (metrics.outage, metrics.is_tracking):
                alarm_state = metrics.outage, metrics.is_tracking
                self._publish_health(has_progressed=metrics.last_progress > last_check - _HEALTH_INTERVAL_S)
                last_check = time.monotonic()
        notify_systemd("STOPPING=1")
        self.stream.stop(resumable=self.stop_signal != signal.SIGINT)
        if wait([future], _DRAIN_TIMEOUT_S).done:
            future.result()

    def _dispatch_events(self, on_event: Callable[[Event], None], future: Future[None]) -> None:
        """Pass events to the listeners. Runs off the main thread, so that a blocked stdout cannot delay shutdown."""
        try:
            for event in self.stream:
                with self.commands.publish_lock:
                    event = self.stream.apply_commands(event)
                    for listener in self.listeners:
                        listener(event)
                on_event(event)
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    def _publish_health(self, has_progressed: bool) -> None:
        """Send the health report to listeners and systemd, and log changes. Pings the watchdog if `has_progressed`."""
        report = self.health.build_report()
        for listener in self.health_listeners:
            listener(report)
        problems = {problem["part"]: problem["message"] for problem in reversed(report["problems"])}
        failing_parts = problems.keys() - (() if self.stream.camera.live else _LIVE_ONLY_HEALTH_PARTS)
        for part in failing_parts - self._reported_parts:
            _logger.warning("%s: %s", part, problems[part])
        for part in self._reported_parts - failing_parts:
            _logger.info("%s: recovered", part)
        self._reported_parts = failing_parts
        status = "; ".join([f"{report['state']}, {report['fps']} frames/s", *problems.values()])
        notify_systemd(f"STATUS={status}", *(["WATCHDOG=1"] if has_progressed else []))

    def _on_signal(self, signal_number: int, _frame: object) -> None:
        if signal_number == _CLIP_SIGNAL:
            self._clip_requested = True
        else:
            self.stop_signal = self.stop_signal or signal_number

    def _close_stream(self) -> None:
        self.stream.stop(resumable=True)
        if not self.stop_signal:
            self.stream.close()

    def _close_log(self) -> None:
        if not self.stop_signal:
            self.log.__exit__()
        elif not self.log.close(_COMMIT_TIMEOUT_S):
            pending_count = self.log.health.pending
            raise BerryscopeError(f"{self.log.directory}: {pending_count} records were not saved; check the disk")


def exit_immediately(status: int) -> None:
    """Exit without cleanup: a normal exit would block or crash on a thread that hangs in a driver or model."""
    sys.stderr.flush()
    os._exit(status)


def _resolve_pass_settings(config: Config) -> PassSettings:
    """Fill in unset keys. A rig with a page is handheld and films between plots, so its passes start manually."""
    start, handheld = config.passes.start or ("manual" if config.page else "automatic"), config.passes.handheld
    handheld = bool(config.page) and start == "manual" if handheld is None else handheld
    return config.passes.model_copy(update={"start": start, "handheld": handheld})


def _open_phenotyper(config: Config, profile: Profile) -> Phenotyper | None:
    if not config.page or config.page.stills != "hppem":
        return None
    return Phenotyper(config.page.hppem_bundle, single_cluster=config.page.single_cluster, profile=profile)
