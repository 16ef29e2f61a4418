"""The chunk sums on a Dask cluster: each worker keeps a part of the rows, and sums over it as we would."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import call
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from hesscli import memory, progress, threads
from hesscli.arrays import tiles
from hesscli.engine.chunks import Shard
from hesscli.errors import InputError
from hesscli.network.records import Dataset
from hesscli.spelling import option
from hesscli.threads import Result

if TYPE_CHECKING:
    from distributed import Client, Future

CONNECT_SECONDS = 2
WORKER_SECONDS = 20  # how long the cluster may be without any worker
_ATTEMPTS = 4  # at one sum

Placed = list[tuple[str, "Future[Any]"]]  # each part in order, with its worker's address


@contextmanager
def connected(address: str | None) -> Iterator["Cluster | None"]:
    """Yield a value for `Objective.cluster`. Without an address it is None, which means this process."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError(f"{option('scheduler')} needs Dask: pip install 'hesscli[dask]'") from None
    if not isinstance(address, str) or not address:
        raise InputError(f"the scheduler must be an address such as tcp://host:8786, not {address!r}")
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        yield Cluster(client)


class Cluster:
    """Rows are sent once, and each model once. A product then sends only its directions."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._rows: tuple[Dataset, Placed] | None = None
        self._parts: WeakKeyDictionary[Shard, Placed] = WeakKeyDictionary()

    def total(self, shard: Shard, job: Callable[..., Result], *arguments: Any) -> Result:
        """Return the sum of `job(part, *arguments)` over the workers' parts of the rows."""
        from distributed import KilledWorker

        for _ in range(_ATTEMPTS):
            try:
                results = self._on_each(self._parts_of(shard), partial(_run, job, arguments))
                total: Any = None
                with progress.task("Sums on the cluster", len(results)) as advance:
                    while results:  # in a fixed order and one at a time, since each may be a whole matrix
                        total = threads.accumulate(total, results.pop(0)[1].result())
                        advance(1)
                return total
            except (CancelledError, KilledWorker, OSError):
                if self._client.status != "running":
                    raise InputError("the connection to the Dask scheduler was lost") from None
                # Dask cannot recompute what a dead worker was sent, so the rows are dealt out again.
                self._rows = None
                self._parts.clear()
        raise InputError("the cluster keeps losing workers; see their logs and their memory limits")

    def _parts_of(self, shard: Shard) -> Placed:
        """Return the workers' `Shard`s. They keep them, and so the forward passes between products."""
        if shard not in self._parts:
            if self._rows is None or self._rows[0] is not shard.data:
                self._rows = shard.data, self._deal(shard.data)
            model = replace(shard, data=shard.data.take(slice(0)))
            self._parts[shard] = self._on_each(self._rows[1], partial(_with_rows, model))
        return self._parts[shard]

    def _deal(self, data: Dataset) -> Placed:
        workers = self._workers()[: len(data)]
        parts = map(data.take, tiles(0, len(data), len(data), len(workers)))
        return [(worker, self._send(part, worker)) for worker, part in zip(workers, parts, strict=True)]

    def _workers(self) -> list[str]:
        from importlib.metadata import version

        from distributed.exceptions import WorkerStartTimeoutError

        try:
            self._client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except WorkerStartTimeoutError:
            raise InputError(f"the Dask scheduler has had no worker for {WORKER_SECONDS} s") from None
        ours, theirs = version("hesscli"), self._client.run(version, "hesscli", on_error="return")
        for worker, found in theirs.items():
            if found != ours and not isinstance(found, OSError):
                raise InputError(
                    f"the worker at {worker} needs hesscli {ours} installed, and reports: {found}"
                )
        if not (ready := sorted(worker for worker, found in theirs.items() if found == ours)):
            raise ConnectionError("the workers went away")
        return ready

    def _on_each(self, parts: Placed, function: Callable[[Any], object]) -> Placed:
        sent, submit = self._send(function, parts[0][0]), self._client.submit
        return [
            (worker, submit(call, sent, part, workers=[worker], allow_other_workers=True, pure=False))
            for worker, part in parts
        ]

    def _send(self, value: object, worker: str) -> "Future[Any]":
        try:
            return self._client.scatter([value], workers=[worker], hash=False, timeout=CONNECT_SECONDS)[0]
        except KeyError:  # how the scheduler says that it no longer knows the worker
            raise ConnectionError(f"the worker at {worker} has gone") from None


def _with_rows(model: Shard, rows: Dataset) -> Shard:
    """Return it on a worker's rows. The terms keep their scales, so the parts' sums add up to the whole."""
    from distributed import get_worker

    # The workers of one machine share its memory, and each has a limit of its own.
    total = memory.total_bytes()
    own = min(get_worker().memory_manager.memory_limit or total, total) / total
    return replace(
        model, data=rows, compute=replace(model.compute, kept_share=own * model.compute.kept_share)
    )


def _run(job: Callable[..., object], arguments: tuple[Any, ...], part: Shard) -> object:
    with np.errstate(all="ignore"):
        return job(part, *arguments)
