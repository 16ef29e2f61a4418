"""Against real worker processes, which these tests start on this machine."""

import logging
import os
import socket
from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.engine import cluster as clusters
from hesscli.engine.cluster import connected
from hesscli.engine.exact import exact_hessian
from hesscli.engine.optimised.replay import fast_shard
from hesscli.engine.products import hessian_product
from hesscli.network.records import Dataset
from tests.commands import run, run_json
from tests.engine.test_sample_weights import weighted_and_repeated
from tests.networks import relative_error
from tests.spectrum.problems import even_saddle, random_problem, saved

distributed = pytest.importorskip("distributed")


def local_cluster(workers):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=50,
    )


@pytest.fixture(scope="module")
def address():
    with local_cluster(2) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(random_problem(rows=31), tmp_path_factory.mktemp("cluster") / "model.h5")


def test_commands_give_what_they_give_in_process(address, model):
    for words, key in [(("spectrum", "--top", 2, "--route", "products"), "top"), (("exact",), "eigenvalues")]:
        here, there = run_json(*words, model), run_json(*words, model, "--scheduler", address)
        assert relative_error(there[key], np.array(here[key])) < 1e-12
        assert (there["loss"], there["trace"]) == pytest.approx((here["loss"], here["trace"]), rel=1e-13)
        assert there["accuracy"] == here["accuracy"]


@pytest.mark.parametrize("matrix", ["scale-free", "empirical-fisher"])
def test_the_other_matrices_on_weighted_rows(address, matrix):
    problem = weighted_and_repeated("mse")[0]
    here, there = (
        hesscli.spectrum(problem, top=1, matrix=matrix, route="products", scheduler=at)
        for at in (None, address)
    )
    assert there.top.values == pytest.approx(here.top.values, rel=1e-12)
    assert there.curvature.trace == pytest.approx(here.curvature.trace, rel=1e-12)


def test_the_workers_weigh_their_rows(address):
    objective = random_problem(rows=31).objective()
    objective = replace(objective, data=replace(objective.data, sample_weights={0: np.arange(31) // 9}))
    with connected(address) as cluster:
        there = exact_hessian(replace(objective, cluster=cluster))
    assert relative_error(there, exact_hessian(objective)) < 1e-13


def test_the_gate_passes(address, model):
    assert run_json("check", model, "--scheduler", address)["passed"]


def test_approximations_are_the_same(address, model):
    here, there = hesscli.approx(model, prune=1), hesscli.approx(model, prune=1, scheduler=address)
    assert relative_error(there.diagonal, here.diagonal) < 1e-13
    assert relative_error(there.matrices.outer_product, here.matrices.outer_product) < 1e-13
    assert there.damage.cheapest[0].actual == pytest.approx(here.damage.cheapest[0].actual, abs=1e-14)


def test_fewer_rows_than_workers(address):
    assert np.allclose(hesscli.spectrum(even_saddle(), top=2, scheduler=address).top.values, [2, -2])


def test_rows_travel_once_and_workers_keep_their_forward_passes(address, monkeypatch):
    sent, scatter = [], distributed.Client.scatter

    def recorded(client, values, **settings):
        sent.extend(len(value) for value in values if isinstance(value, Dataset))
        return scatter(client, values, **settings)

    monkeypatch.setattr(distributed.Client, "scatter", recorded)
    with connected(address) as cluster:
        objective = replace(random_problem(rows=31).objective(), cluster=cluster)
        for other in (objective, objective, objective.at(objective.network.weights / 2)):
            hessian_product(other, np.ones(objective.size))
        assert objective.total(lambda shard: np.array(len(fast_shard(shard).residuals.values))) == 2
    assert sent == [15, 16]


def test_a_worker_that_dies_in_mid_run_changes_nothing(address, tmp_path):
    objective, mark = random_problem(rows=31).objective(), tmp_path / "died"
    expected = exact_hessian(objective)

    def rows_or_death(shard):
        if len(shard.data) == 16 and not mark.exists():
            mark.touch()
            os._exit(1)
        return np.array(len(shard.data))

    with connected(address) as cluster:
        remote = replace(objective, cluster=cluster)
        assert relative_error(hessian_product(remote, np.eye(objective.size)), expected) < 1e-13
        assert remote.total(rows_or_death) == 31
        assert mark.exists()
        assert relative_error(hessian_product(remote, np.eye(objective.size)), expected) < 1e-13


def test_a_worker_that_leaves_between_two_products_changes_nothing():
    objective = random_problem().objective()
    direction = np.ones(objective.size)
    with local_cluster(2) as local, connected(local.scheduler_address) as cluster:
        remote = replace(objective, cluster=cluster)
        before = hessian_product(remote, direction)
        first = min(local.workers.values(), key=lambda nanny: nanny.worker_address)
        local.sync(first.close)
        assert relative_error(hessian_product(remote, direction), before) < 1e-13


def test_a_lost_scheduler_is_an_input_error():
    with local_cluster(0) as local, connected(local.scheduler_address) as cluster:
        local.close()
        with pytest.raises(hesscli.InputError, match="was lost"):
            hessian_product(replace(even_saddle().objective(), cluster=cluster), np.ones(2))


def test_a_cluster_without_workers_is_refused(model, monkeypatch):
    monkeypatch.setattr(clusters, "WORKER_SECONDS", 0.2)
    with local_cluster(0) as cluster:
        result = run("spectrum", model, "--scheduler", cluster.scheduler_address)
    assert result.exit_code == 2 and "no worker" in result.stderr
    assert logging.getLogger("distributed.batched").disabled  # or a lost connection would log a traceback


def test_an_unreachable_scheduler_is_one_line_and_exit_2(model, monkeypatch):
    monkeypatch.setattr(clusters, "CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:  # bound, so that nothing else can listen there
        closed.bind(("127.0.0.1", 0))
        result = run("spectrum", model, "--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}")
    assert result.exit_code == 2
    assert result.stderr.count("\n") == 1 and "no Dask scheduler answers" in result.stderr
