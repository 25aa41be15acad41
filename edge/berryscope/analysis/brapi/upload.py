"""Idempotent upload: the difference between the log's totals and the server's observations, including corrections."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timezone, tzinfo
from typing import Any

from berryscope.analysis.brapi.client import BrapiClient, ObservationUnit, ObservationVariable, ServerObservation
from berryscope.analysis.exports.plot_totals import build_brapi_observations, get_observation_time
from berryscope.analysis.totals import PlotTotal
from berryscope.analysis.trait_statistics import compute_plot_traits

COLLECTOR = "Berryscope"
"""Identifies Berryscope's observations; others are never changed. Some servers drop the external references."""
_MAX_BATCH_SIZE = 500

_Payload = dict[str, Any]


@dataclass
class BrapiUploadPlan:
    new: dict[date, list[_Payload]] = field(default_factory=lambda: defaultdict(list))
    changed: dict[date, dict[str, _Payload]] = field(default_factory=lambda: defaultdict(dict))
    unchanged_count: int = 0
    orphaned: list[tuple[date, ServerObservation]] = field(default_factory=list)
    """Observations uploaded earlier for which the log no longer has a total."""

    @property
    def pending_count(self) -> int:
        return sum(map(len, (*self.new.values(), *self.changed.values())))

    def send_requests(self, client: BrapiClient) -> None:
        """Send each day separately: an older Breedbase keeps only the last value per plot and variable of a request."""
        for observations in self.new.values():
            for start in range(0, len(observations), _MAX_BATCH_SIZE):
                client.create_observations(observations[start : start + _MAX_BATCH_SIZE])
        for by_id in self.changed.values():
            pairs = list(by_id.items())
            for start in range(0, len(pairs), _MAX_BATCH_SIZE):
                client.update_observations(dict(pairs[start : start + _MAX_BATCH_SIZE]))


def plan_upload(
    totals: Sequence[PlotTotal],
    study: str,
    units: Mapping[str, ObservationUnit],
    variables: Mapping[str, ObservationVariable],
    server_observations: Sequence[ServerObservation],
    zone: tzinfo | None,
) -> BrapiUploadPlan:
    """Compare `totals` with `server_observations`. `units` are keyed by plot name, and `variables` by trait."""
    variable_ids = {variable.id for variable in variables.values()}
    days = {(units[total.plot or ""].id, get_observation_time(total)): total.day for total in totals}
    uploaded = {
        (stored.unit, stored.variable, day): stored
        for stored in server_observations
        if stored.collector == COLLECTOR and stored.variable in variable_ids and (day := _get_day(stored, days, zone))
    }
    plan = BrapiUploadPlan()
    for total in totals:
        unit = units[total.plot or ""]
        for payload in _build_payloads(total, study, unit, variables):
            existing = uploaded.pop((unit.id, payload["observationVariableDbId"], total.day), None)
            if existing is None:
                plan.new[total.day].append(payload)
            elif _is_up_to_date(existing, payload):
                plan.unchanged_count += 1
            else:
                plan.changed[total.day][existing.id] = payload
    plan.orphaned = [(day, stored) for (_, _, day), stored in uploaded.items()]
    return plan


def _build_payloads(
    total: PlotTotal, study: str, unit: ObservationUnit, variables: Mapping[str, ObservationVariable]
) -> Iterator[_Payload]:
    values = compute_plot_traits(total)
    if "ripe_share" in values:
        values["ripe_percent"] = round(100 * values["ripe_share"], 2)
    observations = build_brapi_observations(total, values)
    for trait, variable in variables.items():
        if trait in values:
            yield observations[trait] | {
                "studyDbId": study,
                "observationUnitDbId": unit.id,
                "observationUnitName": unit.name or total.plot,
                "observationVariableDbId": variable.id,
                "observationVariableName": variable.name or trait,
                "collector": COLLECTOR,
                "value": str(values[trait] or "0.0"),  # an older Breedbase treats "0" as a missing value
            }


def _get_day(stored: ServerObservation, days: Mapping[tuple[str, datetime], date], zone: tzinfo | None) -> date | None:
    """`days` is keyed by unit id and time, because a photo keeps its local date, which may differ in `zone`."""
    try:
        return date.fromisoformat(str(stored.get_info("date")))
    except ValueError:
        if not isinstance(stored.time, datetime):
            return None
        # Times are sent in UTC, and Breedbase returns them without a time zone.
        time = stored.time.replace(tzinfo=stored.time.tzinfo or timezone.utc)
        return days.get((stored.unit or "", time)) or time.astimezone(zone).date()


def _is_up_to_date(stored: ServerObservation, payload: _Payload) -> bool:
    if stored.get_info("date") and stored.get_info("partial") != payload["additionalInfo"].get("partial"):
        return False
    try:
        return math.isclose(float(stored.value or "nan"), float(payload["value"]))
    except ValueError:
        return False
