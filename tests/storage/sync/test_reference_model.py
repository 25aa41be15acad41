"""Property test: any history of two devices and a collector has the totals of a reference model without records."""

import shutil
from dataclasses import dataclass, field
from datetime import date
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berryscope.storage.log import Origin
from berryscope.storage.sync import collect_batches, send_log
from berryscope.storage.sync.directory import prepare_directory
from tests.support.field_logs import JULY_TIMESTAMP, FakeClock, make_counts, open_log, read_log_totals

RIGS, PLOTS, SIDES, DAYS = ("one", "two"), ("A1", "a 1", "B"), ("left", "Left", "right"), (date(2027, 6, 9), None)
TODAY = date(2027, 7, 1)

RESULTS = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["pass", "pass", "short", "gap", "killed", "restarted", "undone", "covered", "still"]),
        "rig": st.sampled_from(RIGS),
        "plot": st.sampled_from(PLOTS),
        "side": st.sampled_from(SIDES),
        "berries": st.integers(140, 150).map(lambda half: 2 * half),  # all repeats agree
        "day": st.sampled_from(DAYS),
        "file": st.sampled_from([None, None, None, "1", "2"]),
    }
)
CHANGES = st.one_of(
    st.fixed_dictionaries({"void": st.booleans()}),
    st.fixed_dictionaries({"plot": st.sampled_from(PLOTS), "side": st.sampled_from(SIDES)}),
    st.fixed_dictionaries({"captured": st.sampled_from([DAYS[0], TODAY])}),
)
CORRECTIONS = st.fixed_dictionaries(
    {"kind": st.just("correction"), "of": st.integers(0, 99), "in_office": st.booleans(), "change": CHANGES}
)
SYNCS = st.fixed_dictionaries({"kind": st.just("sync"), "rig": st.sampled_from(RIGS)})


@dataclass
class LoggedResult:
    id: str
    step: dict
    changes: list = field(default_factory=list)


def compute_expected_totals(results):
    """Return (pass berry count, still berry count, reasons) by (plot, day)."""
    current = []
    for result in results:
        step = result.step
        copies = [
            candidate
            for candidate in results
            if candidate is result or (step["file"] and candidate.step["file"] == step["file"])
        ]
        newest = ([candidate for candidate in copies if candidate.step["kind"] != "killed"] or copies)[-1]
        corrected = {**step, "captured": step["day"] or TODAY, "void": False}
        for _, change in sorted(change for candidate in copies for change in candidate.changes):
            corrected |= change
        if newest is result and not corrected["void"] and step["kind"] != "covered":
            current.append(
                corrected | {"plot": corrected["plot"].replace(" ", "").upper(), "side": corrected["side"].lower()}
            )
    totals = {}
    for key in {(item["plot"], item["captured"]) for item in current}:
        group = [item for item in current if (item["plot"], item["captured"]) == key]
        pass_total, reasons = 0, set()
        for side in ("left", "right"):
            passes = [item for item in group if item["side"] == side and item["kind"] != "still"]
            reasons_by_kind = {"gap": {"gap"}, "killed": {"cut_short"}}
            reasons_by_kind["short"] = {"shorter"} if any(item["kind"] != "short" for item in passes) else set()
            if complete := [item["berries"] for item in passes if not reasons_by_kind.get(item["kind"])]:
                pass_total += fmean(complete)
            elif passes:
                max_count = max(item["berries"] for item in passes)
                pass_total += max_count
                reasons.add(
                    frozenset().union(
                        *(reasons_by_kind[item["kind"]] for item in passes if item["berries"] == max_count)
                    )
                )
        totals[key] = (pass_total, sum(item["berries"] for item in group if item["kind"] == "still"), reasons)
    return totals


class SimulatedFleet:
    def __init__(self, directory):
        self.directory, self.results, self.clock = directory, [], FakeClock(JULY_TIMESTAMP)
        self.logs = {name: open_log(directory / name, name, self.clock) for name in (*RIGS, "office")}
        prepare_directory(directory / "drive")

    def apply_step(self, step):
        self.clock.seconds += 1
        if step["kind"] == "sync":
            self.sync_log(step["rig"])
        elif step["kind"] != "correction":
            self.log_result(step)
        elif self.results:
            result = self.results[step["of"] % len(self.results)]
            if step["in_office"]:
                self.sync_log(result.step["rig"])
                collect_batches(str(self.directory / "drive"), self.directory / "office")
            log = self.logs["office" if step["in_office"] else result.step["rig"]]
            log.append_correction(result.id, **step["change"])
            result.changes.append((self.clock.seconds, step["change"]))

    def log_result(self, step):
        kind, rig, half = step["kind"], step["rig"], make_counts(step["berries"] // 2)
        log, origin = self.logs[rig], Origin([step["file"] * 64] if step["file"] else [], step["day"], "given")
        if kind == "still":
            still = log.append_still(
                {"counts": make_counts(step["berries"])}, step["plot"], step["side"], origin=origin
            )
            return self.results.append(LoggedResult(still, step))
        open_pass = log.start_pass(step["plot"], step["side"], origin=origin)
        self.results.append(LoggedResult(open_pass.id, step))
        log.set_distance(1 if kind == "short" else 10)
        if kind == "covered":
            log.append_frame(make_counts(), 0)
            return log.end_pass(partial=["covered"])
        log.append_berries(half)
        if kind == "restarted":
            log = self.reopen_log(rig)
            log.continue_pass(log.find_unfinished_pass())
        if kind == "undone":
            log.start_pass("neighbour", step["side"])
            log.append_berries(make_counts(3))
            log.end_pass(is_void=True)
            log.continue_pass(open_pass)
        log.append_berries(half)
        return self.reopen_log(rig) if kind == "killed" else log.end_pass(partial=["gap"] * (kind == "gap"))

    def reopen_log(self, rig):
        assert self.logs[rig].close(60)
        self.logs[rig] = open_log(self.directory / rig, rig, self.clock)
        return self.logs[rig]

    def sync_log(self, name):
        assert self.logs[name].flush(60)
        send_log(str(self.directory / "drive"), self.directory / name)


@settings(max_examples=25)
@given(st.lists(st.one_of(RESULTS, RESULTS, CORRECTIONS, SYNCS), min_size=4, max_size=25), st.randoms())
def test_totals_match_reference_model_for_any_history_and_collection_order(tmp_path_factory, steps, random):
    fleet = SimulatedFleet(directory := tmp_path_factory.mktemp("farm"))
    for step in steps:
        fleet.apply_step(step)
    for name, log in fleet.logs.items():
        fleet.sync_log(name)
        assert log.close(60)
    batches = sorted(directory.glob("drive/batches/*/*"))
    random.shuffle(batches)
    for subset in (batches[: len(batches) // 2], batches):
        for path in subset:
            (directory / "other/batches" / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory / "other/batches" / path.parent.name)
        collect_batches(str(directory / "other"), directory / "head office")
    days = {(day.plot.replace(" ", "").upper(), day.day): day for day in read_log_totals(directory / "head office")}
    model = compute_expected_totals(fleet.results)
    assert days.keys() == model.keys()
    for key, (pass_total, still_total, reasons) in model.items():
        day = days[key]
        assert sum((day.counts or {}).values()) == pytest.approx(pass_total)
        assert sum((day.pooled_still_counts or {}).values()) == still_total
        # Of two partial passes with equal counts, either may be the one that is used.
        assert set(day.incomplete_reasons) <= set().union(*reasons) and all(
            codes & set(day.incomplete_reasons) for codes in reasons
        )
