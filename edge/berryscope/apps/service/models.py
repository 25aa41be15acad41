"""Engine builds and parity checks for the models and back ends that the service's daemons are configured with."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from berryscope.apps.daemon.config import Config
from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Precision, Task
from berryscope.deploy.device import is_missing_engines, prepare_bundle
from berryscope.deploy.engines import ProgressCallback
from berryscope.deploy.parity import ParityResult
from berryscope.errors import BerryscopeError


class _ModelUsage(NamedTuple):
    task: Task
    bundle: str | None
    """None means the active installed model."""
    backend: str | None = None
    precision: Precision | None = None


def build_missing_engines(configs: Iterable[Config], report: ProgressCallback) -> Iterator[ParityResult]:
    for usage in _list_model_usages(configs):
        if usage.backend in (None, "tensorrt") and is_missing_engines(
            bundle := Bundle.open_for_task(usage.bundle, usage.task), usage.precision
        ):
            bundle.verify_hashes()
            yield from prepare_bundle(bundle, usage.precision, "tensorrt", report)


def prepare_fetched_bundle(configs: Iterable[Config], bundle: Bundle, report: ProgressCallback) -> None:
    """Prepare `bundle` for each back end and precision that `configs` use with the active model."""
    task = bundle.manifest.task
    usages = [usage for usage in _list_model_usages(configs) if usage.task == task and usage.bundle is None]
    for usage in usages or [_ModelUsage(task, None)]:
        prepare_bundle(bundle, usage.precision, usage.backend, report)


def find_pinned_labels(configs: Iterable[Config], task: Task) -> list[str]:
    """Return the labels of the bundles that `configs` set for `task`, in place of the active model."""
    labels = []
    for usage in _list_model_usages(configs):
        if usage.task == task and usage.bundle:
            with suppress(BerryscopeError):  # the daemon and `doctor` report it
                labels.append(Bundle.open(usage.bundle).label)
    return list(dict.fromkeys(labels))


def _list_model_usages(configs: Iterable[Config]) -> list[_ModelUsage]:
    usages = []
    for config in configs:
        usages.append(_ModelUsage("detect", config.model.bundle, config.model.backend, config.model.precision))
        if config.page and config.page.stills == "hppem":
            usages.append(_ModelUsage("segment", config.page.hppem_bundle))
    return list(dict.fromkeys(usages))
