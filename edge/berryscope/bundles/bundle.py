"""Opening, verifying and writing model bundles."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from berryscope.bundles.manifest import FORMAT_VERSION, Manifest, ModelSpec, Precision, Task
from berryscope.bundles.shipped import DEFAULT_MODELS, SHIPPED_DIRECTORY, SHIPPED_NAMES, format_shipped_names
from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.system import paths
from berryscope.system.files import compute_sha256, write_atomically

MANIFEST_FILE = "manifest.json"
_REMEDY = "copy or export the bundle again"


def is_yolo_file(model: str | Path) -> bool:
    """Return whether `model` names an Ultralytics checkpoint or ONNX export, which only `export` reads."""
    return Path(model).suffix.lower() in (".pt", ".onnx") and not Path(model).is_dir()


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest
    digest: str
    """The manifest's SHA-256, which covers every file through their hashes."""

    @classmethod
    def open_for_task(cls, model: str | Path | Bundle | None = None, task: Task = "detect") -> Bundle:
        """Open `model` (a path or shipped name; default: the installed bundle, else the shipped one) for `task`."""
        if model is None:
            installed = paths.get_active_model_link(task)
            model = installed if installed.is_symlink() else SHIPPED_DIRECTORY / DEFAULT_MODELS[task]
        bundle = model if isinstance(model, Bundle) else cls.open(model, task)
        if bundle.manifest.task != task:
            raise BerryscopeError(
                f"{bundle.directory}: is a model to {bundle.manifest.task} with; choose one to {task} with, "
                f"such as {DEFAULT_MODELS[task]}"
            )
        return bundle

    @classmethod
    def open(cls, model: str | Path, task: Task | None = None) -> Bundle:
        """Open a directory or shipped name. An error suggests the shipped models for `task`."""
        if is_yolo_file(model):
            raise BerryscopeError(f"{model}: is not a model bundle; convert it first: berryscope export {model}")
        is_shipped = model in SHIPPED_NAMES and not (Path(model) / MANIFEST_FILE).exists()
        directory = (SHIPPED_DIRECTORY / model if is_shipped else Path(model)).resolve()
        path = directory / MANIFEST_FILE
        try:
            content = path.read_bytes()
            fields = json.loads(content)
            if fields["format_version"] > FORMAT_VERSION:
                raise BerryscopeError(
                    f"{path}: has format version {fields['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade Berryscope"
                )
            return cls(directory, Manifest.model_validate(fields), compute_sha256(content))
        except OSError as error:
            raise BerryscopeError(
                f"{model}: is not a model bundle ({MANIFEST_FILE}: {error.strerror}); "
                f"pass a directory created by `berryscope export`, or one of {format_shipped_names(task)}"
            ) from error
        except ValidationError as error:
            raise BerryscopeError(f"{path}: is corrupt ({format_validation_error(error)}); {_REMEDY}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise BerryscopeError(f"{path}: is not a readable manifest ({error}); {_REMEDY}") from error

    @classmethod
    def write(
        cls,
        directory: Path,
        spec: ModelSpec,
        graphs: Mapping[str, Mapping[Precision, bytes]],
        other_files: Mapping[str, bytes] | None = None,
        tensorrt_graphs: Mapping[str, Mapping[Precision, bytes]] | None = None,
    ) -> Bundle:
        """Write a bundle to `directory`. The manifest is last, so an interrupted write leaves no valid bundle."""
        contents = dict(other_files or {})

        def add_graphs(group: Mapping[str, Mapping[Precision, bytes]], suffix: str) -> dict[str, dict[Precision, str]]:
            names = {role: {precision: f"{role}.{precision}.{suffix}" for precision in group[role]} for role in group}
            contents.update({name: group[role][precision] for role in names for precision, name in names[role].items()})
            return names

        names, tensorrt_names = add_graphs(graphs, "onnx"), add_graphs(tensorrt_graphs or {}, "tensorrt.onnx")
        for name, content in contents.items():
            write_atomically(directory / name, content)
        manifest = Manifest(
            **spec.model_dump(include=set(ModelSpec.model_fields)),
            graphs=names,
            tensorrt_graphs=tensorrt_names,
            files={name: compute_sha256(content) for name, content in contents.items()},
        )
        write_atomically(directory / MANIFEST_FILE, manifest.model_dump_json(indent=2).encode() + b"\n")
        return cls.open(directory)

    @property
    def label(self) -> str:
        """The `name@digest` that records store."""
        return f"{self.manifest.name}@{self.digest[:12]}"

    def read(self, name: str) -> bytes:
        """Return the content of the file `name`, verified against the manifest's hash."""
        path = self.directory / name
        if name not in self.manifest.files or Path(name).is_absolute() or ".." in Path(name).parts:
            raise BerryscopeError(f"{path}: is not a file of this bundle; {_REMEDY}")
        try:
            content = path.read_bytes()
        except OSError as error:
            raise BerryscopeError(f"{path}: {error.strerror}; {_REMEDY}") from error
        if compute_sha256(content) != self.manifest.files[name]:
            raise BerryscopeError(f"{path}: is corrupt (its hash differs from the manifest's); {_REMEDY}")
        return content

    def read_graph(self, role: str, precision: Precision, tensorrt: bool = False) -> bytes:
        available = self.manifest.graphs.get(role, {})
        if tensorrt:
            available = available | self.manifest.tensorrt_graphs.get(role, {})
        if precision not in available:
            raise BerryscopeError(
                f"{self.directory}: has no {precision} graph for {role}, only: {', '.join(available) or 'none'}; "
                "choose one of those or export it again"
            )
        return self.read(available[precision])

    def verify_hashes(self) -> None:
        for name in self.manifest.files:
            self.read(name)
