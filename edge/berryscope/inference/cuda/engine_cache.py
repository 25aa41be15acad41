"""The TensorRT engine cache, keyed by TensorRT version and GPU, since an engine loads only on those that built it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from berryscope.bundles.bundle import Bundle
from berryscope.bundles.manifest import Precision
from berryscope.errors import BerryscopeError
from berryscope.inference.cuda.structs import MAX_BATCH
from berryscope.inference.runners.precisions import GPU_PRECISIONS, select_precision
from berryscope.preprocess.tiling import MAX_TILE_SIZE
from berryscope.system import cache, paths
from berryscope.system.files import compute_sha256

MAX_INPUT_SHAPE = (MAX_BATCH, MAX_TILE_SIZE, MAX_TILE_SIZE, 3)
"""The largest input (N, H, W, 3) that a detector engine must accept."""

_staged_engines: dict[Path, bytes] = {}


@dataclass(frozen=True)
class Platform:
    library: str
    gpu: str

    def __str__(self) -> str:
        return f"{self.library} on {self.gpu}"

    @property
    def key(self) -> str:
        return compute_sha256(f"{self} {MAX_INPUT_SHAPE}".encode())[:12]


class EngineCache:
    """A bundle's engines for one platform. Only engines that passed the parity check are stored."""

    def __init__(self, bundle: Bundle, platform: Platform) -> None:
        self._bundle, self._platform = bundle, platform
        self._directory = paths.get_engine_directory(bundle.digest)
        self._precision_path = self._directory / "precision"
        self.remedy = f"build it with: berryscope export {bundle.directory}"

    def get_default_precision(self) -> Precision:
        """Return the precision that was stored last, else the bundle's preferred one for a GPU."""
        stored = [name for name in get_args(Precision) if name.encode() == cache.read_entry(self._precision_path)]
        return select_precision(self._bundle, next(iter(self._bundle.manifest.graphs), ""), [*stored, *GPU_PRECISIONS])

    def find_engine(self, role: str, precision: Precision) -> bytes | None:
        path = self._get_path(role, precision)
        return _staged_engines.get(path) or cache.read_entry(path)

    def read(self, role: str, precision: Precision) -> bytes:
        if (engine := self.find_engine(role, precision)) is not None:
            return engine
        origins = [cache.read_metadata(path) for path in sorted(self._directory.glob(f"{role}.{precision}.*.engine"))]
        builders = sorted({f"{origin['library']} on {origin['gpu']}" for origin in origins if "gpu" in origin})
        if self._get_path(role, precision).exists():
            cause = f"for {self._platform} is truncated or corrupt"
        elif builders:
            cause = f"was built for {' and '.join(builders)}, and this is {self._platform}"
        else:
            cause = f"for {self._platform} has not been built"
        raise BerryscopeError(
            f"{self._bundle.label}: its {precision} {role} engine {cause}; {self.remedy} --precision {precision}"
        )

    @contextmanager
    def stage_engines(self, engines: Mapping[str, bytes], precision: Precision) -> Iterator[None]:
        """Expose `engines` (by role) to this process only, and store them if the block raises no exception."""
        by_path = {self._get_path(role, precision): engine for role, engine in engines.items()}
        _staged_engines.update(by_path)
        try:
            yield
        finally:
            for path in by_path:
                del _staged_engines[path]
        for path, engine in by_path.items():
            cache.write_entry(path, engine, **asdict(self._platform))
        cache.write_entry(self._precision_path, precision.encode())

    def _get_path(self, role: str, precision: Precision) -> Path:
        if not role.isidentifier():
            raise BerryscopeError(f"{self._bundle.directory}: has a graph with the role {role!r}; export it again")
        return self._directory / f"{role}.{precision}.{self._platform.key}.engine"
