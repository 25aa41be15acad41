"""The JSON that the report's scripts display. No step scans frame records, so their number does not affect speed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import date, datetime, timedelta, tzinfo
from typing import Any

from berryscope.analysis import harvest_status
from berryscope.analysis.date_validation import partition_misdated
from berryscope.analysis.harvest_status import HarvestStatus, PlotHistory
from berryscope.analysis.repeats import MIN_BERRY_COUNT
from berryscope.analysis.report.field_map import GpsTrack, build_sites
from berryscope.analysis.report.images import EmbeddedImages, embed_images
from berryscope.analysis.report.plot_json import Json, serialize_group, serialize_plot, serialize_total
from berryscope.analysis.totals import (
    PlotTotal,
    compute_plot_totals,
    filter_observations,
    is_failed_count,
)
from berryscope.analysis.yield_model import YieldModel
from berryscope.reasons import REASONS
from berryscope.storage.log.missing import find_missing_records
from berryscope.storage.log.observation import Observation
from berryscope.storage.log.observation_index import ObservationIndex
from berryscope.storage.log.outages import list_camera_outages
from berryscope.storage.log.plot_list import PlotList
from berryscope.storage.log.queries import SELECT_ALL, Selection, sample_pass_positions
from berryscope.storage.log.store import Store
from berryscope.tables.names import NameCanonicalizer, natural_sort_key

_MAX_LISTED_PROBLEMS = 1000
_POSITIONS_PER_SEGMENT = 8


@dataclass(frozen=True)
class ReportSettings:
    title: str = "Field report"
    ready_percent: float = 60
    stale_days: int = 10
    selection: Selection = SELECT_ALL
    zone: tzinfo | None = None
    plot_list: PlotList | None = None
    yield_model: YieldModel | None = None


def build_report_data(store: Store, settings: ReportSettings) -> Json:
    index = ObservationIndex(settings.zone, with_images=True).refresh(store)
    observations, until, yield_model = index.list_observations(), settings.selection.until, settings.yield_model
    listed_plots = settings.plot_list.cultivars if settings.plot_list else None
    last_day = (until - timedelta(microseconds=1)).astimezone(settings.zone).date() if until else None
    totals = compute_plot_totals(observations, listed_plots, settings.selection)
    totals, misdated = partition_misdated(totals, last_day or date.min)
    # This machine's clock may be behind those of the devices.
    today = min(max([datetime.now(settings.zone).date(), *(total.day for total in totals)]), last_day or date.max)
    histories = harvest_status.build_plot_histories(totals)
    harvest_days = yield_model.get_last_harvest_days(last_day or date.max) if yield_model else None
    statuses = harvest_status.compute_harvest_statuses(
        histories, today, settings.ready_percent, settings.stale_days, harvest_days
    )
    images = embed_images(store.directory, index, totals)
    plots = _serialize_plots(statuses, images, settings)
    by_cultivar: dict[str, list[HarvestStatus]] = defaultdict(list)
    for status in statuses:
        if cultivar := plots[status.history.plot]["cultivar"]:
            by_cultivar[cultivar].append(status)
    used = [observation for total in totals for observation in total.used_observations]
    return {
        "title": settings.title,
        "today": today,
        "readyAt": settings.ready_percent,
        "staleDays": settings.stale_days,
        "forecastDays": harvest_status.FORECAST_DAYS,
        "fewBerries": MIN_BERRY_COUNT,
        "reasons": {code: (reason.description, reason.remedy) for code, reason in REASONS.items()},
        "plots": [plots[name] for name in sorted(plots, key=natural_sort_key)],
        "farm": serialize_group(statuses, yield_model),
        "cultivars": [{"name": name, **serialize_group(group, yield_model)} for name, group in by_cultivar.items()],
        "weighings": yield_model and _summarize_weighings(yield_model),
        "unnamed": [serialize_total(total) for total in totals if not total.plot],
        "unnamedPictures": _serialize_images(images, None, settings.zone),
        "sites": [asdict(site) for site in build_sites(_collect_gps_tracks(store, histories, totals))],
        "unsetClocks": sorted({observation.device for observation in used if not observation.time_trusted}),
        "rigs": list(_summarize_rigs([*misdated, *totals])),
        **_list_problems(store, filter_observations(observations, settings.selection), misdated, settings),
    }


def _serialize_plots(
    statuses: Sequence[HarvestStatus], images: EmbeddedImages, settings: ReportSettings
) -> dict[str, Json]:
    """Return each plot by name, including listed plots that were not surveyed."""
    plots: dict[str, Json] = {
        status.history.plot: serialize_plot(status, settings.yield_model) | {"rank": rank}
        for rank, status in enumerate(sorted(statuses, key=lambda status: status.urgency_key))
    }
    for listed in settings.plot_list.plots if settings.plot_list else ():
        if settings.selection.contains_plot(listed.id):
            unseen = {"name": listed.id, "cultivar": listed.cultivar, "status": "unseen", "rank": len(plots)}
            plots.setdefault(listed.id, unseen | {"marks": [], "days": []})["details"] = list(listed.details.items())
    canonicalize = NameCanonicalizer()
    for name, plot in plots.items():
        plot["cultivar"] = plot["cultivar"] and canonicalize(plot["cultivar"])
        plot["pictures"] = _serialize_images(images, name, settings.zone)
        if settings.plot_list and "details" not in plot:
            plot["marks"].append("not in the plot list")
    return plots


def _format_local_time(time: datetime, zone: tzinfo | None) -> str:
    return time.astimezone(zone).strftime("%Y-%m-%dT%H:%M")


def _serialize_images(images: EmbeddedImages, plot: str | None, zone: tzinfo | None) -> list[Json]:
    return [
        {"time": _format_local_time(image.time, zone), "device": image.device, "address": data_url}
        for image, data_url in images.get(plot, [])
    ]


def _summarize_weighings(model: YieldModel) -> Json:
    days, grams_per_berry = [weighing.day for weighing in model.weighings], 1000 * model.kilograms_per_berry
    return {"count": len(days), "first": min(days), "last": max(days), "gramsPerBerry": grams_per_berry}


def _collect_gps_tracks(
    store: Store, histories: Sequence[PlotHistory], totals: Sequence[PlotTotal]
) -> dict[str, GpsTrack]:
    """Locate each plot by its latest passes, or else stills. If no total has a plot, each total is its own track."""
    by_plot = {history.plot: history.totals for history in histories}
    by_plot = by_plot or {f"No plot {number}": [total] for number, total in enumerate(totals, 1)}
    tracks: dict[str, GpsTrack] = {}
    for plot, plot_totals in by_plot.items():
        for total in sorted(plot_totals, key=lambda total: (total.pass_count > 0, total.day), reverse=True):
            if points := [point for used in total.used_observations for point in _list_positions(store, used)]:
                tracks[plot] = GpsTrack(points, total.distance_m if total.is_complete else None)
                break
    return tracks


def _list_positions(store: Store, observation: Observation) -> list[tuple[float, float]]:
    """Return the (latitude, longitude) of the ends of `observation` and of samples between them."""
    points = [(end["lat"], end["lon"]) for end in (observation.position, observation.end_position) if end]
    for segment_id in observation.segment_ids if points and observation.kind == "pass" else ():
        points += sample_pass_positions(store, segment_id, _POSITIONS_PER_SEGMENT)
    return points


def _summarize_rigs(totals: Sequence[PlotTotal]) -> Iterator[Json]:
    """Yield each camera with its models, newest first."""
    rigs: dict[tuple[str, str], list[Observation]] = defaultdict(list)
    for observation in (observation for total in totals for observation in total.observations):
        rigs[observation.device, observation.camera or ""].append(observation)
    for (device, camera), observations in sorted(rigs.items()):
        observations.sort(key=lambda observation: observation.time)
        spans: dict[str, list[date]] = {}
        for observation in reversed(observations):
            if observation.model:
                spans.setdefault(observation.model, [observation.day, observation.day])[0] = observation.day
        pass_count = sum(observation.kind == "pass" for observation in observations)
        yield {
            "name": f"{device}, camera {camera}" if camera else device,
            "models": [{"name": model, "first": first, "last": last} for model, (first, last) in spans.items()],
            "last": observations[-1].day,
            "passes": pass_count,
            "stills": len(observations) - pass_count,
            "unsetClock": not all(observation.time_trusted for observation in observations),
        }


def _list_problems(
    store: Store, observations: Sequence[Observation], misdated: Sequence[PlotTotal], settings: ReportSettings
) -> Json:
    """Return misdated and failed counts, camera outages and missing records: each list's length and first items."""

    def serialize_observation(item: Observation) -> Json:
        return {"id": item.id, "plot": item.plot, "device": item.device, "day": item.day, "reasons": item.partial}

    devices, outages = settings.selection.devices, list_camera_outages(store, settings.selection)
    failed = [observation for observation in observations if observation.is_current and is_failed_count(observation)]
    problems: dict[str, list[Any]] = {
        "misdated": [
            serialize_observation(observation) | {"berries": observation.total, "ripe": observation.counts["mature"]}
            for total in misdated
            for observation in total.observations
        ],
        "blind": list(map(serialize_observation, reversed(failed))),
        "gaps": [asdict(outage) | {"time": _format_local_time(outage.time, settings.zone)} for outage in outages],
        "missing": [str(span) for span in find_missing_records(store) if not devices or span.device in devices],
    }
    return {name: {"count": len(items), "items": items[:_MAX_LISTED_PROBLEMS]} for name, items in problems.items()}
