"""The chunk sums on a Dask cluster: each worker keeps a part of the rows, and sums over it as we would."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from hesscli import progress
from hesscli.arrays import Array
from hesscli.engine.chunks import Shard
from hesscli.errors import InputError
from hesscli.network.records import Dataset

if TYPE_CHECKING:
    from distributed import Client, Future

CONNECT_SECONDS = 2
WORKER_SECONDS = 20  # how long the cluster may be without any worker
_ATTEMPTS = 4  # at one sum

Placed = list[tuple[str, "Future[Any]"]]  # each part in order, with its worker's address


@contextmanager
def connected(address: str | None) -> Iterator["DaskCluster | None"]:
    """A value for `Objective.cluster`. Without an address it is None, which means this process."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'hesscli[dask]'") from None
    if not isinstance(address, str) or not address:
        raise InputError(f"the scheduler must be an address such as tcp://host:8786, not {address!r}")
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
    # Both log a traceback for a lost connection, which we recover from or report in one line.
    with _quiet("distributed.client"), _quiet("distributed.batched"), client:
        yield DaskCluster(client)


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


class DaskCluster:
    """Rows are sent once, and each model once. A product then sends only its directions."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._rows: tuple[Dataset, Placed] | None = None
        self._parts: WeakKeyDictionary[Shard, Placed] = WeakKeyDictionary()

    def total(self, shard: Shard, job: Callable[..., Array], *arguments: Any) -> Array:
        from distributed import KilledWorker

        for _ in range(_ATTEMPTS):
            try:
                return self._sum(self._on_each(self._parts_of(shard), _run, _Call(job, arguments)))
            except (CancelledError, KilledWorker, OSError):
                if self._client.status != "running":
                    raise InputError("the connection to the Dask scheduler was lost") from None
                # Dask cannot recompute what a dead worker was sent, so the rows are dealt out again.
                self._rows = None
                self._parts.clear()
        raise InputError("the cluster keeps losing workers; see their logs and their memory limits")

    def _parts_of(self, shard: Shard) -> Placed:
        """Workers keep their `Shard`s, and with them the forward passes between products."""
        if shard not in self._parts:
            if self._rows is None or self._rows[0] is not shard.data:
                self._rows = shard.data, self._deal(shard.data)
            self._parts[shard] = self._on_each(self._rows[1], _with_rows, shard.part(slice(0)))
        return self._parts[shard]

    def _deal(self, data: Dataset) -> Placed:
        workers = self._workers()[: len(data)]
        edges = [len(data) * index // len(workers) for index in range(len(workers) + 1)]
        return [
            (worker, self._send(data.take(slice(start, stop)), worker))
            for worker, start, stop in zip(workers, edges, edges[1:], strict=False)
        ]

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

    def _on_each(self, parts: Placed, function: Callable[[Any, Any], object], argument: object) -> Placed:
        sent, submit = self._send(argument, parts[0][0]), self._client.submit
        return [
            (worker, submit(function, part, sent, workers=[worker], allow_other_workers=True, pure=False))
            for worker, part in parts
        ]

    def _send(self, value: object, worker: str) -> "Future[Any]":
        try:
            return self._client.scatter([value], workers=[worker], hash=False, timeout=CONNECT_SECONDS)[0]
        except KeyError:  # how the scheduler says that it no longer knows the worker
            raise ConnectionError(f"the worker at {worker} has gone") from None

    @staticmethod
    def _sum(results: Placed) -> Array:
        """In a fixed order and one at a time, since each may be a whole matrix."""
        total: Any = 0
        with progress.task("Sums on the cluster", len(results)) as advance:
            while results:
                total += results.pop(0)[1].result()
                advance(1)
        return np.asarray(total)


@dataclass(frozen=True)
class _Call:
    job: Callable[..., Array]
    arguments: tuple[Any, ...]


def _with_rows(rows: Dataset, model: Shard) -> Shard:
    return replace(model, data=rows)


def _run(part: Shard, call: _Call) -> Array:
    with np.errstate(all="ignore"):
        return call.job(part, *call.arguments)
