import numpy as np

from benchmarks import forecast as benchmark


def test_range_covers_about_80_percent_of_outcomes_after_harvest(monkeypatch):
    monkeypatch.setattr(benchmark, "FIELDS", 40)
    errors = benchmark.compute_errors(seed=5, noise=0.02, interval_days=3, berries=1000, is_harvested=True)
    coverages = [np.mean([is_covered for _, is_covered, *_ in rows]) for rows in errors.values()]
    assert len(coverages) == 2 and all(0.76 < coverage < 0.92 for coverage in coverages)
