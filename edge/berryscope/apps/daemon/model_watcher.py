"""Hot reloading of a model that is installed or rolled back while the daemon runs."""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import get_args

from berryscope.bundles.manifest import Task
from berryscope.errors import format_user_error
from berryscope.inference.detector import Detector
from berryscope.pipeline import Stream
from berryscope.system import paths

_POLL_INTERVAL_S = 1.0
_logger = logging.getLogger(__name__)


class ModelWatcher:
    """Polls each task's active-model symlink, and loads a new model in the background while the old one runs."""

    def __init__(self, open_detector: Callable[[], Detector]) -> None:
        self._open_detector = open_detector
        # Read before loading, so that no switch is missed.
        self._targets = {task: _resolve_model_link(task) for task in get_args(Task)}
        self._failures: dict[Task, str] = {}
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self.detector = open_detector()
        self._detectors = [self.detector]

    @property
    def problem(self) -> str | None:
        return next(iter(self._failures.copy().values()), None)

    def watch_model(self, task: Task, reload: Callable[[], None], on_poll: Callable[[], None] = lambda: None) -> None:
        """Call `reload` whenever the symlink of `task` changes, and `on_poll` at every poll."""

        def poll_link() -> None:
            while not self._closed.wait(_POLL_INTERVAL_S):
                on_poll()
                if (target := _resolve_model_link(task)) != self._targets[task]:
                    self._targets[task] = target
                    self._try_reload(task, reload)

        self._threads.append(threading.Thread(target=poll_link, name=f"{task}-model", daemon=True))
        self._threads[-1].start()

    def watch_detector(self, stream: Stream) -> None:
        replaced_at: dict[Detector, float] = {}

        def reload_detector() -> None:
            self._detectors.append(detector := self._open_detector())
            stream.change_detector(detector)
            _logger.info("The model %s is ready, and takes over between passes", detector.provenance["model"])

        def close_unused_detectors() -> None:
            for detector in [loaded for loaded in self._detectors if not stream.uses_detector(loaded)]:
                # Inference may still be running on it until the pipeline makes progress.
                if stream.metrics.last_progress > replaced_at.setdefault(detector, time.monotonic()):
                    detector.close()
                    self._detectors.remove(detector)
                    del replaced_at[detector]

        self.watch_model("detect", reload_detector, close_unused_detectors)

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()
        for detector in self._detectors:
            detector.close()

    def _try_reload(self, task: Task, reload: Callable[[], None]) -> None:
        try:
            reload()
        except Exception as error:  # keep the old model on any failure
            cause = format_user_error(error) or repr(error)
            self._failures[task] = f"the new model failed to load, so the old one stays in use: {cause}"
        else:
            self._failures.pop(task, None)


def _resolve_model_link(task: Task) -> str:
    return os.path.realpath(paths.get_active_model_link(task))
