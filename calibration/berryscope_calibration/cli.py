"""`berryscope calibrate`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from berryscope.apps.cli.console import create_app, print_json, print_table
from berryscope.apps.cli.options import JsonOption
from berryscope.apps.cli.selection import LogOption, TimezoneOption, parse_timezone
from berryscope.errors import BerryscopeError, format_validation_error
from berryscope.system import paths

if TYPE_CHECKING:
    from berryscope.analysis.yield_model import YieldModel
    from berryscope.profile import Profile

_PLAUSIBLE_GRAMS = (0.5, 50)
"""Per counted ripe berry. A berry weighs 1 to 5 g, and a camera sees 10% to 100% of them."""
_OUTLIER_RATIO = 2

app = create_app()

SourceArgument = Annotated[str, Argument(help="An image from the camera, or the camera itself as for `run --source`.")]
SizeOption = Annotated[tuple[int, int] | None, Option(help="Camera width and height, as set for the daemon.")]
CameraOption = Annotated[
    str | None,
    Option(help="The camera's name, as in the daemon's settings. Default: the source, or a file's EXIF make."),
]
SavedCameraOption = Annotated[str | None, Option(help="The saved camera name, as printed by `calibrate show`.")]


@app.callback(no_args_is_help=True)
def calibrate() -> None:
    """Calibrate a camera's white balance, scale and lens, and counts."""


@app.command("colour")
def calibrate_white_balance(
    source: SourceArgument,
    region: Annotated[
        tuple[int, int, int, int] | None, Option(help="The card's left, top, right and bottom. Default: the centre.")
    ] = None,
    size: SizeOption = None,
    camera: CameraOption = None,
) -> None:
    """Set a camera's white balance from a grey card."""
    from berryscope_calibration.images import capture_calibration_frame
    from berryscope_calibration.white_balance import measure_gains

    with capture_calibration_frame(source, size) as frame:
        gains = measure_gains(frame.picture, region)
    _save_profile(_load_camera_profile(source, camera).copy_with(gains=gains))


@app.command("marker")
def write_marker(out: Annotated[Path, Argument()] = Path("marker.pdf")) -> None:
    """Write the marker to print for `calibrate scale`."""
    from berryscope.system.files import write_atomically
    from berryscope_calibration.scale import MARKER_MM, render_marker_pdf

    if out.suffix.lower() != ".pdf":
        raise BerryscopeError(f"{out}: expected the extension .pdf, as the marker must print at its exact size")
    write_atomically(out, render_marker_pdf())
    print(f"Wrote {out}. Print it at actual size, and check that the black square is {MARKER_MM} mm wide.")


@app.command("scale")
def calibrate_scale(
    source: SourceArgument,
    marker_mm: Annotated[
        float | None, Option(min=10, max=1000, help="The black square's width, if it did not print at 60 mm.")
    ] = None,
    size: SizeOption = None,
    camera: CameraOption = None,
) -> None:
    """Set a camera's millimetres per pixel from the printed marker, held as far away as the berries."""
    from berryscope_calibration.images import capture_calibration_frame
    from berryscope_calibration.scale import MARKER_MM, measure_scale

    with capture_calibration_frame(source, size) as frame:
        scale = measure_scale(frame.picture, marker_mm or MARKER_MM, frame.sensor_mode)
    _save_profile(_load_camera_profile(source, camera).copy_with(scale=scale, format_version=2))


@app.command("lens")
def calibrate_lens(
    file: Annotated[
        Path, Argument(exists=True, dir_okay=False, help="A video of a chessboard, or a ROS or OpenCV .yaml file.")
    ],
    corners: Annotated[tuple[int, int], Option(min=3, max=50, help="The chessboard's inner corners.")] = (9, 6),
    camera: CameraOption = None,
) -> None:
    """Set a camera's focal length and distortion, for a wide lens."""
    from berryscope_calibration.lens import fit_lens, read_lens_file

    is_yaml = file.suffix.lower() in (".yaml", ".yml")
    if is_yaml and camera is None:
        raise BerryscopeError(f"{file}: does not identify its camera; pass the camera's name as --camera")
    lens = read_lens_file(file) if is_yaml else fit_lens(file, corners)
    _save_profile(_load_camera_profile(str(file), camera).copy_with(lens=lens))


@app.command("counts")
def calibrate_counts(
    hand_counts: Annotated[Path, Argument(dir_okay=False, help="A table with the columns cluster and hand count.")],
    clusters: Annotated[
        Path | None,
        Argument(dir_okay=False, help="From `phenotype --csv`. Omit it if the first table has both counts."),
    ] = None,
    save: Annotated[bool, Option(help="Let `phenotype` report corrected counts from now on.")] = True,
    json: JsonOption = False,
) -> None:
    """Fit hand counts against visible counts, overall and by cultivar."""
    from berryscope_calibration.counts import MIN_CULTIVAR_CLUSTERS, fit_correction, read_count_pairs

    pairs, warnings = read_count_pairs(hand_counts, clusters)
    for warning in warnings:
        print(f"note: {warning}", file=sys.stderr)
    correction = fit_correction(pairs)
    lines = [("all", correction.overall), *correction.cultivars.items()]
    if any(pair.cultivar for pair in pairs) and sum(line.clusters for _, line in lines[1:]) < len(pairs):
        rule = f"its own regression needs {MIN_CULTIVAR_CLUSTERS} clusters of different sizes"
        print(f"note: a cultivar that is not listed uses the overall regression; {rule}", file=sys.stderr)
    if json:
        print_json(correction.model_dump())
    else:
        rows = [
            (name, line.clusters, *(f"{value:.3f}" for value in (line.slope, line.intercept, line.r2, line.rmse)))
            for name, line in lines
        ]
        print_table(("cultivar", "clusters", "slope", "intercept", "R²", "RMSE"), rows, "Hand count on visible count")
    if save:
        print(f"Saved to {correction.save()}. Delete that file to stop correcting counts.", file=sys.stderr)


@app.command("kilograms")
def calibrate_kilograms(
    sheet: Annotated[Path, Argument(help="A row for each plot picked, with the columns plot, date and kg (or g, lb).")],
    log: LogOption = None,
    out: Annotated[
        Path | None, Option(help="A file for `report --kilograms`. Default: in the log directory, where it is found.")
    ] = None,
    plot_list: Annotated[Path | None, Option(help="A list of the plots, with their cultivars.")] = None,
    id_column: Annotated[str | None, Option(help="Its column of ids, if not named like plot_id.")] = None,
    zone_name: TimezoneOption = None,
) -> None:
    """Fit kilograms on ripe berries counted, from a few plots picked and weighed, so that the report shows weights."""
    from berryscope.analysis.totals import read_plot_totals
    from berryscope.analysis.yield_model import YIELD_MODEL_FILE_NAME
    from berryscope.storage.log.plot_list import read_plot_list
    from berryscope.storage.log.store import open_store
    from berryscope_calibration.weighings import fit_yield_model, read_harvest_weights

    log_directory = log or paths.get_default_log_directory()
    output_path = out or log_directory / YIELD_MODEL_FILE_NAME
    harvests, warnings = read_harvest_weights(sheet)
    listed = read_plot_list(plot_list, id_column).cultivars if plot_list else None
    with open_store(log_directory) as store, store.transaction(write=False):
        path = store.resolve_output_path(output_path)
        totals = read_plot_totals(store, zone=parse_timezone(zone_name), listed_plots=listed)
        model, skipped = fit_yield_model(harvests, totals)
    model.save(path)
    for warning in (*warnings, *skipped, *_find_outliers(model)):
        print(f"note: {warning}", file=sys.stderr)
    _print_yield_model(model)
    print(f"Wrote {output_path}. Next: berryscope report{f' --kilograms {out}' if out else ''}")


@app.command("show")
def show_calibrations() -> None:
    """Show each camera's white balance, scale and lens, and the count correction."""
    from berryscope.phenotype.correction import CountCorrection
    from berryscope.profile import Profile

    for profile in Profile.list_saved() or [Profile()]:
        _print_profile(profile)
    if correction := CountCorrection.load():
        line = correction.overall
        print(f"Count correction: {line.slope:.3f} x count {line.intercept:+.3f}, from {line.clusters} clusters")


@app.command("rename")
def rename_calibration(
    name: Annotated[str, Argument(help="The new camera name.")], camera: SavedCameraOption = None
) -> None:
    """Assign a calibration to another camera. Without --camera, the unnamed calibration."""
    from berryscope.profile import Profile, get_profile_path

    old_path, new_path = _find_profile_path(camera), get_profile_path(_validate_camera_name(name))
    if new_path.exists() and new_path != old_path:
        raise BerryscopeError(f"{name}: is already calibrated; first run `berryscope calibrate clear --camera` on it")
    _save_profile(Profile.read(old_path).copy_with(camera=_validate_camera_name(name)))
    if new_path != old_path:
        old_path.unlink()


@app.command("clear")
def clear_calibrations(
    camera: SavedCameraOption = None,
    all_cameras: Annotated[bool, Option("--all", help="Delete the calibration of every camera.")] = False,
) -> None:
    """Delete a camera's white balance and scale. Without --camera or --all, the unnamed calibration."""
    from berryscope.profile import get_profile_path, list_profile_paths

    if all_cameras and camera is not None:
        raise BerryscopeError("--all and --camera contradict each other; pass one of them")
    selected_paths = list_profile_paths() if camera is None else [_find_profile_path(camera)]
    if camera is None and not all_cameras and set(selected_paths) - {get_profile_path(None)}:
        if get_profile_path(None) not in selected_paths:
            raise BerryscopeError("no camera was named; pass --camera with a name from `calibrate show`, or --all")
        selected_paths = [get_profile_path(None)]
    for path in selected_paths:
        path.unlink()
        print(f"Deleted {path}.")
    print("A running daemon keeps its calibration until it restarts.")


def _load_camera_profile(source: str, camera: str | None) -> Profile:
    """Return the saved profile of `camera`, or of the camera at `source`; an empty one if there is none."""
    from berryscope.camera import get_calibration_name
    from berryscope.profile import Profile

    name = get_calibration_name(source) if camera is None else _validate_camera_name(camera)
    return (Profile.find_saved(name, is_given=camera is not None) or Profile()).copy_with(camera=name)


def _validate_camera_name(name: str) -> str:
    from pydantic import ValidationError

    from berryscope.camera import CameraSettings
    from berryscope.system.passwords import redact_source

    try:
        return redact_source(CameraSettings(name=name).name or name)
    except ValidationError as error:
        raise BerryscopeError(f"camera {format_validation_error(error)}; use a short name, such as left-arm") from error


def _find_profile_path(camera: str | None) -> Path:
    from berryscope.profile import get_profile_path

    if not (path := get_profile_path(camera)).exists():
        description = "without a name" if camera is None else f"of {camera}"
        raise BerryscopeError(f"there is no calibration {description}; `berryscope calibrate show` lists the names")
    return path


def _save_profile(profile: Profile) -> None:
    path = profile.save()
    _print_profile(profile)
    print(f"Saved to {path}. A running daemon loads its camera's calibration when it restarts.")


def _print_profile(profile: Profile) -> None:
    gains, scale = profile.gains, profile.scale
    print(f"Calibration: {profile.id or 'none'}")
    if profile.camera:
        print(f"Camera: {profile.camera}")
    elif profile.id:
        scope = "every unnamed camera and file" if profile.format_version == 1 else "files without tags"
        print(f"Camera: none, so it applies to {scope}. `berryscope calibrate rename NAME` assigns it to one camera.")
    if gains:
        print("White balance: blue x {:.3f}, green x {:.3f}, red x {:.3f}".format(*gains))
    if scale:
        print("Scale: {:.4f} mm per pixel in images of {} x {}".format(scale.mm_per_pixel, *scale.picture_size))
    if lens := profile.lens:
        print("Lens: focal length {:.0f} pixels in images of {} x {}".format(lens.intrinsics[0], *lens.image_size))
    if scale and (mode := scale.sensor_mode):
        print("Sensor mode: {} x {}, showing {} x {} of the sensor's pixels".format(*mode.size, *mode.area))


def _find_outliers(model: YieldModel) -> list[str]:
    warnings = [
        f"{weighing.plot} weighed {weighing.kilograms:.3g} kg where the others predict {predicted:.3g}; check its row"
        for weighing, predicted in zip(model.weighings, model.leave_one_out_predictions, strict=True)
        if not 1 / _OUTLIER_RATIO < weighing.kilograms / predicted < _OUTLIER_RATIO
    ]
    if not _PLAUSIBLE_GRAMS[0] <= (grams := 1000 * model.kilograms_per_berry) <= _PLAUSIBLE_GRAMS[1]:
        warnings.append(f"{grams:.3g} g per counted berry is implausible; check the unit and the plots")
    return warnings


def _print_yield_model(model: YieldModel) -> None:
    width = max(len("Plot"), *(len(weighing.plot) for weighing in model.weighings))
    print(f"{'Plot':<{width}}  Picked      Ripe berries  Weighed, kg  From the others, kg")
    for weighing, predicted in zip(model.weighings, model.leave_one_out_predictions, strict=True):
        values = f"{weighing.ripe:12,.0f}  {weighing.kilograms:11.2f}  {predicted:19.2f}"
        print(f"{weighing.plot:<{width}}  {weighing.day}  {values}")
    estimate, low, high = model.estimate_yield([1])
    print(f"{1000 * model.kilograms_per_berry:.2f} g per ripe berry counted, from {len(model.weighings)} weighings.")
    print(f"90% of plots will weigh from {low / estimate - 1:+.0%} to {high / estimate - 1:+.0%} of their estimate.")
