"""`factor` on tables and arrays."""

import h5py
import numpy as np
import pytest

import hesscli
from tests.commands import run, run_json
from tests.ensemble.problems import SOURCE_PROBLEMS

QUICK = {"sources": 1, "hidden": 4, "sweeps": 60}


@pytest.fixture(scope="module")
def rows():
    return SOURCE_PROBLEMS["coil"].rows(0)[:60]


def test_the_saved_decoder_has_the_reported_error(rows, tmp_path):
    table, decoder = tmp_path / "rows.csv", tmp_path / "decoder.h5"
    numbered = np.column_stack([np.arange(60), 50 * rows + 7])
    np.savetxt(table, numbered, delimiter=",", header="id,x,y,z", comments="")
    report = run_json("factor", table, "--drop", "id", "--hidden", 3, "--sweeps", 60, "--save", decoder)
    exact = run_json("exact", decoder)
    assert (report["columns"], report["sources"]) == (["x", "y", "z"], 2)
    assert exact["loss"] == pytest.approx(report["reconstruction_mse"])
    variances = np.linalg.eigvalsh(np.cov(50 * rows.T, bias=True))
    assert report["sources_in_use"] > 0
    assert report["pca_mse"] == pytest.approx(variances[: 3 - report["sources_in_use"]].sum() / 3)
    with h5py.File(decoder) as file:
        assert file["posterior/variance"].shape == (exact["weights"],)
        assert file["posterior/source_variance"].shape == file["data/x"].shape == (60, 2)


def test_a_change_of_units_changes_only_the_units(rows):
    plain, scaled = hesscli.factor(rows, **QUICK), hesscli.factor(1e6 * rows - 4e7, **QUICK)
    assert scaled.reconstruction_mse == pytest.approx(1e12 * plain.reconstruction_mse)
    assert scaled.costs == pytest.approx(plain.costs + rows.size * np.log(1e6))


def test_restarts_keep_the_lowest_cost_and_repeat_exactly(rows):
    first, again = (hesscli.factor(rows, restarts=3, **QUICK) for _ in range(2))
    costs = first.factors.restart_costs
    assert len(set(costs)) == 4
    assert first.costs[-1] <= costs.min() + 1e-9 < first.costs[-1] + 20
    assert np.array_equal(first.costs, again.costs)
    assert hesscli.factor(rows, restarts=3, seed=1, **QUICK).factors.restart_costs[0] != costs[0]


def test_a_spare_source_goes_out_of_use_and_a_constant_column_does_no_harm():
    rng = np.random.default_rng(0)
    line = rng.normal(size=(80, 1)) * rng.normal(size=6) + 0.1 * rng.normal(size=(80, 6))
    result = hesscli.factor(np.column_stack([line, np.full(80, 0.3)]), hidden=3, sweeps=300, restarts=1)
    assert result.factors.in_use.tolist() == [True, False]
    assert result.factors.run.noise_stds == pytest.approx([0.1] * 6 + [0], abs=0.03)


def test_the_report_and_its_page(rows, tmp_path):
    np.save(tmp_path / "rows.npy", rows)
    shown = run("factor", tmp_path / "rows.npy", "--sweeps", 20, "--html", tmp_path / "page.html").stdout
    assert "Undecided how many sources" in shown
    assert max(map(len, shown.splitlines())) <= 80
    assert (tmp_path / "page.html").read_text().count("<img") >= 3


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.eye(5)[:, :2], {"sources": 3}, "exceeds the number of columns"),
        (np.eye(3)[:2], {"sources": 2}, "needs more than 2 rows"),
        (np.ones((5, 3)), {}, "every row is the same"),
        (np.eye(4), {"hidden": 0}, "`hidden` takes whole numbers"),
        (np.eye(4), {"restarts": 1.5}, "`restarts` takes whole numbers"),
        (np.eye(4), {"moments": "exact"}, "`moments` takes"),
        (np.eye(4), {"hidden": 10**12}, "does not fit in memory"),
    ],
)
def test_unusable_input(data, options, message):
    with pytest.raises(hesscli.InputError, match=message):
        hesscli.factor(data, **options)
