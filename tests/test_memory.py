"""The memory probe, on made-up cgroup trees and under a real `ulimit -v`."""

import json
import resource
import sys

import pytest

from hesscli import memory
from hesscli.analysis import planner
from hesscli.errors import LimitError
from hesscli.loaders.limits import check_fits_in_memory
from tests.cli.models import random_model
from tests.commands import run_process

GIB = 1 << 30
UNLIMITED_V1 = 9223372036854771712
V2 = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 25 0:27 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
    "32 25 0:28 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
)
LIMIT = "memory.limit_in_bytes"

TREES = {
    "v2 in a namespace": ("0::/", V2.format("/"), {"memory.max": GIB}),
    "v2, its own": ("0::/a/b", V2.format("/"), {"a/memory.max": 2 * GIB, "a/b/memory.max": GIB}),
    "v2, an ancestor's and not a sibling's": (
        "0::/a/b/c",
        V2.format("/"),
        {"a/memory.max": GIB, "a/b/memory.max": 2 * GIB, "a/b/c/memory.max": "max", "a/z/memory.max": 5},
    ),
    "v1 nested, beside an unused v2": (
        "5:cpu:/z\n4:memory:/a/b\n0::/",
        V1.format("/") + "33 25 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n",
        {f"memory/a/{LIMIT}": GIB, f"memory/a/b/{LIMIT}": UNLIMITED_V1, f"memory/z/{LIMIT}": 5},
    ),
    "v1 in Docker": (
        "4:memory:/docker/id/job",
        V1.format("/docker/id"),
        {f"memory/{LIMIT}": 2 * GIB, f"memory/job/{LIMIT}": GIB},
    ),
    "v1, an ancestor outside the container": (
        "4:memory:/pod/id",
        V1.format("/pod/id"),
        {f"memory/{LIMIT}": UNLIMITED_V1, "memory/memory.stat": f"rss 7\nhierarchical_memory_limit {GIB}"},
    ),
}


def tree(root, memberships, mounts, limits):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (files | {"proc/self/cgroup": memberships, "proc/self/mountinfo": mounts}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


@pytest.mark.parametrize("case", TREES)
def test_the_least_limit_above_the_process_is_found(case, tmp_path):
    assert memory.cgroup_limit(tree(tmp_path, *TREES[case])) == GIB


def test_without_cgroups_or_a_limit_there_is_none(tmp_path):
    assert memory.cgroup_limit(tmp_path) > 1e18
    assert memory.cgroup_limit(tree(tmp_path, "0::/", V2.format("/"), {"memory.max": "max"})) > 1e18


def test_the_loaders_and_the_route_both_respect_the_container(monkeypatch):
    small, large = (planner.FORMING.copies * size**2 for size in (2000, 4000))
    assert planner.fits_in_memory(large)
    check_fits_in_memory("x", GIB // 4)
    monkeypatch.setattr(memory, "cgroup_limit", lambda: GIB // 4)
    assert planner.fits_in_memory(small) and not planner.fits_in_memory(large)
    with pytest.raises(LimitError, match="x needs 256 MiB"):
        check_fits_in_memory("x", GIB // 4)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_under_ulimit_products_give_the_report_and_large_rows_are_refused(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (3 * GIB, 3 * GIB))

    model = random_model(tmp_path / "m.h5", sizes=(200, 100, 1), rows=4)  # its matrix takes 3.3 GB
    done = run_process("exact", model, "--json", preexec_fn=limit)
    assert done.returncode == 0, done.stderr
    assert "GB of memory" in json.loads(done.stdout)["why_no_matrix"]
    done = run_process("info", model, "--synthetic", 2_000_000, preexec_fn=limit)
    assert (done.returncode, "MiB are free" in done.stderr) == (2, True), done.stderr
