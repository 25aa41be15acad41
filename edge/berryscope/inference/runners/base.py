"""The interface that every backend implements."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from berryscope.bundles.manifest import Precision
from berryscope.errors import BerryscopeError


class Runner(Protocol):
    """Maps input tensors to output tensors, which are valid until the next call."""

    backend: str
    precision: Precision

    def infer(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]: ...

    def close(self) -> None: ...


@contextmanager
def wrap_backend_errors(context: str) -> Iterator[None]:
    """Re-raise any exception as a one-line `BerryscopeError`. onnxruntime's errors have no narrower common base."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[-240:]
        raise BerryscopeError(f"{context} ({cause}); choose another back end or export the model again") from error
