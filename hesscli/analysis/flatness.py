"""Which of several models is the flattest, by each measure, as far as the error bars tell."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Literal, NamedTuple

from hesscli.analysis.curvature import Curvature
from hesscli.linalg.eigenpairs import Bounds

Measure = Literal["top", "trace"]

# Two files of one function differ by this little, through the rounding of their weights, and no one would
# choose between models by it.
_NEGLIGIBLE = 1e-3


class Ranking(NamedTuple):
    """The models in the order of one measure. They are known by their places among those given."""

    order: tuple[int, ...]  # from the lowest value
    tied: tuple[int, ...]  # those that may be the lowest

    @property
    def flattest(self) -> int | None:
        return self.tied[0] if len(self.tied) == 1 else None


class Flatness(NamedTuple):
    rankings: Mapping[Measure, Ranking]  # none where the models' losses cannot be compared

    @property
    def flattest(self) -> int | None:
        """The model that some measure shows to be the flattest, and none shows not to be."""
        rankings = self.rankings.values()
        shown = [ranking.flattest for ranking in rankings if ranking.flattest is not None]
        return shown[0] if shown and all(shown[0] in ranking.tied for ranking in rankings) else None


def compare_flatness(curvatures: Sequence[Curvature], measures: Sequence[Measure]) -> Flatness:
    return Flatness({measure: _ranked([_interval(c, measure) for c in curvatures]) for measure in measures})


def _interval(curvature: Curvature, measure: Measure) -> Bounds:
    if measure == "top":
        return Bounds(curvature.largest.low - curvature.zero_tolerance, curvature.largest.high)
    if curvature.trace is None:  # it is smaller than its error bar
        reach = 2 * (curvature.trace_error or inf)
        return Bounds(-reach, reach)
    error = (curvature.trace_error or 0.0) + curvature.zero_tolerance
    return Bounds(curvature.trace - error, curvature.trace + error)


def _ranked(intervals: Sequence[Bounds]) -> Ranking:
    order = sorted(range(len(intervals)), key=lambda place: sum(intervals[place]))
    level = min(high + _NEGLIGIBLE * abs(high) for _, high in intervals)
    return Ranking(tuple(order), tuple(place for place in order if intervals[place].low <= level))
