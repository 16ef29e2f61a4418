"""Windows over a series: rows t - N to t - 1 are the input for the target of row t.

They are views, so each value of the series is held, and scaled, once. Without a window the same steps
leave the rows as they are.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hesscli.arrays import Array, Indices, Shape
from hesscli.errors import InputError
from hesscli.loaders.data.inputs import fit_inputs, squeezed
from hesscli.loaders.data.records import FoundData, Scaling
from hesscli.loaders.data.rows import Rows, shape_text
from hesscli.network.records import Input
from hesscli.spelling import option


class Windowing(NamedTuple):
    length: int | None
    step: Input  # the input, with the shape of one row of the series
    axis: int = 0  # of the steps, in a window
    flat: Shape = ()  # the shape of an input that takes a window's steps end to end

    @classmethod
    def of(cls, x: Input, length: int | None) -> "Windowing":
        """Return how the input takes windows: along its first axis of this or of open length, or flat."""
        if length is None:
            return cls(None, x)
        for axis, size in enumerate(x.shape):
            if size in (length, None):
                return cls(length, Input(x.name, x.shape[:axis] + x.shape[axis + 1 :]), axis)
        shape = tuple(filter(None, x.shape))
        if len(squeezed(shape)) > 1 or prod(shape) % length:
            raise InputError(
                f"{option('window', length)} does not fit input {x.name!r}, which takes {shape_text(shape)}"
            )
        return cls(length, Input(x.name, (prod(shape) // length,)), flat=shape)

    def cut(self, series: Array) -> Array:
        """Return every window of an (N, ...) series as a view, (N - length + 1, *the input's shape)."""
        if self.length is None:
            return series
        steps = sliding_window_view(np.ascontiguousarray(series), self.length, axis=0)
        windows = np.moveaxis(steps, -1, 1 + self.axis)
        return windows.reshape(len(windows), *self.flat) if self.flat else windows

    def series_of(self, windows: Array) -> Array | None:
        """Return the series that `cut` made these windows from; None unless they are still its views."""
        if self.flat:
            steps = windows.reshape(len(windows), self.length or 1, -1)
        else:
            steps = np.moveaxis(windows, 1 + self.axis, 1)
        return np.concatenate([steps[:-1, 0], steps[-1]]) if steps.strides[0] == steps.strides[1] else None


class InputSeries(NamedTuple):
    """One input's rows before they are cut."""

    rows: Rows
    windowing: Windowing

    @property
    def windows(self) -> Rows:
        """Every window, the last of which has no target. A fault in one is placed in the series."""
        if self.windowing.length is None:
            return self.rows

        def locate(row: int, position: int) -> str:
            step, entry = divmod(int(self._sources.flat[position]), prod(self.rows.shape))
            return self.rows.place(row + step, entry)

        return Rows(self.windowing.cut(self.rows.values), self.rows.origin, locate=locate)

    def over_a_window(self, scaling: Scaling) -> Scaling:
        """Return the scaling of one step, repeated for each."""
        if not scaling.offset.ndim:
            return scaling
        return Scaling(*(part.ravel()[self._sources % part.size] for part in scaling))

    def taken(self, chosen: slice | Indices, scaling: Scaling | None) -> Array:
        """Return the chosen windows, under a scaling that has a window's shape."""
        cut, (values, origin) = self.windowing.cut, (self.rows.values, self.rows.origin)
        if scaling is None:
            return cut(values)[chosen]
        if isinstance(chosen, slice) and (of_a_step := self._of_a_step(scaling)):
            return cut(of_a_step.applied(Rows(values, origin)).values)[chosen]
        return scaling.applied(Rows(cut(values)[chosen], origin)).values

    def _of_a_step(self, scaling: Scaling) -> Scaling | None:
        """Return the scaling of one step; None if it was made for windows of another shape."""
        if self.windowing.length is None or not scaling.offset.ndim:
            return scaling
        if scaling.offset.shape != self._sources.shape:
            return None
        first_step = self._sources < prod(self.rows.shape)
        return Scaling(*(part[first_step].reshape(self.rows.shape) for part in scaling))

    @property
    def _sources(self) -> Array:
        """For each entry of the first window, its flat position in the series."""
        shape = (self.windowing.length or 1, *self.rows.shape)
        return np.asarray(self.windowing.cut(np.arange(prod(shape)).reshape(shape))[0])


def fit_series(
    found: FoundData, inputs: Sequence[Input], length: int | None, reshape: Shape
) -> list[InputSeries]:
    """Return each input's rows in the shape of one step, or without a `length` in the input's own."""
    windowings = [Windowing.of(x, length) for x in inputs]
    steps = fit_inputs(found, [windowing.step for windowing in windowings], reshape)
    if length is not None and (count := len(steps[0].values)) < length:
        raise InputError(f"{steps[0].origin} has {count:,} rows, and a window takes {length:,}")
    return list(map(InputSeries, steps, windowings))
