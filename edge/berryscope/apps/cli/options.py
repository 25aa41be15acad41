"""Options shared by several commands."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from berryscope.bundles.shipped import format_shipped_names


def _create_model_option(kind: str, task: str | None, default: str = "the one that `model list` shows in use") -> Any:
    return typer.Option(
        "--model", help=f"{kind}: a bundle directory or {format_shipped_names(task)}. Default: {default}."
    )


DetectorOption = Annotated[str | None, _create_model_option("The detector", "detect")]
SegmenterOption = Annotated[str | None, _create_model_option("The segmenter", "segment")]
ModelOption = Annotated[str | None, _create_model_option("A detector or segmenter", None, "the detector in use")]
BackendOption = Annotated[
    str | None,
    typer.Option(
        "--backend", help="tensorrt, onnxruntime-cuda, openvino or onnxruntime. Default: the fastest available."
    ),
]
PrecisionOption = Annotated[
    Literal["fp32", "fp16", "int8"] | None,
    typer.Option("--precision", case_sensitive=False, help="Default: the fastest for the back end."),
]
MinScoreOption = Annotated[
    float | None,
    typer.Option("--min-score", min=0, max=1, help="Score threshold. Default: the model's, for unbiased counts."),
]
CameraOption = Annotated[
    str | None,
    typer.Option("--camera", help="Name of the camera calibration. Default: the camera in the files' metadata."),
]
CameraNameOption = Annotated[
    str | None, typer.Option("--camera", metavar="NAME", help="Camera name for records, topics and calibration.")
]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", envvar="BERRYSCOPE_CONFIG", help="TOML config file; options override it.")
]
SourceOption = Annotated[
    str | None,
    typer.Option(
        "--source",
        help="Video file, directory to watch, /dev/videoN, picamera2, csi, realsense, rtsp://..., gst:PIPELINE, "
        "ROS bag or simulator.",
    ),
]
PlotOption = Annotated[str | None, typer.Option(help="Plot ID of the pass.")]
SideOption = Annotated[str | None, typer.Option(help="Side of the plot, such as left or right. Sides are summed.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Write JSON Lines to stdout.")]
LicenseOption = Annotated[
    bool, typer.Option("--licence", help="Print the model's licence and exit. Some weights are non-commercial.")
]
