"""Each op's rules alone, against differences of the rule before."""

import importlib
import inspect
import pickle
import pkgutil

import numpy as np
import pytest

from hesscli.network import ops
from hesscli.network.activations import ACTIVATIONS, FUNCTIONS, RELU, TANH, power
from hesscli.network.ops import linear
from hesscli.network.ops.base import NotDifferentiable, Op, OpState
from hesscli.network.ops.bilinear import Contract, Multiply
from hesscli.network.ops.convolution import ChannelsLast, Depthwise, Grouped, Tiles, Winograd
from hesscli.network.ops.selection import Fixed, Max
from hesscli.network.ops.sharing import ForEachSample, SharedContract, SharedOne
from hesscli.network.ops.softmax import LogSoftmax, Softmax
from hesscli.network.ops.take import Gather, Take
from hesscli.network.ops.weights import Affine, Lookup, WeightUse
from hesscli.network.ops.windows import MaxPool, Sliding, Windows

SAMPLES, STEP = 2, 1e-5
CONSTANTS = np.random.default_rng(0).normal(size=(5, 4))
EVERY_OTHER = linear.Slice((3, 4), [slice(1, None), slice(None, None, 2)])
LOOKUP = Lookup(0, (3, 1, 2), (4,))
STRIDED = Sliding((4, 5), (2, 2), (1, 2), (1, 2), ((0, 0), (0, 1)))
SAME = Sliding((4, 5), (3, 2), (1, 1), (1, 1), ((1, 1), (0, 1)))
LIFT, DROP = Tiles.around(SAME)

# Each op, with the shapes of its inputs.
CASES = [
    (linear.Add(), (3, 4), (3, 4), (3, 4)),
    (linear.Concatenate((3, 5), -2, [2, 3]), (3, 2), (3, 3)),
    (linear.Scale(CONSTANTS[:3, :, None], CONSTANTS[2:, :1, None]), (3, 4)),
    (linear.Scale(None, CONSTANTS[:3, :, None]), (3, 4)),
    (linear.Rearrange((6, 4), (2, 3, 4), (2, 0, 1), (8, 3)), (6, 4)),
    (EVERY_OTHER, (3, 4)),
    (linear.Transposed(EVERY_OTHER), (2, 2)),
    (linear.Sum((3, 4), (3, 1)), (3, 4)),
    (linear.Transposed(linear.Sum((3, 4), (1, 4))), (1, 4)),
    (linear.AlongAxis(CONSTANTS, -3), (3, 4, 2)),
    (Windows(STRIDED), (2, 4, 5)),
    (Windows(SAME, channels_last=True), (2, 4, 5)),
    (MaxPool(STRIDED), (2, 4, 5)),
    (MaxPool(SAME), (2, 4, 5)),
    (LIFT, (2, 4, 5)),
    (linear.Transposed(DROP), (2, *DROP.positions)),
    (Winograd(0, (3, 2), (2, 1, 3), (36, 1, 1)), (2, 36, 1, 1)),
    (Winograd(0, (3,), (2, 2, 3), (6, 2)), (4, 6, 2)),
    (Grouped(0, (4, 2, 3), (4, 2), [3]), (6, 4, 2)),
    (linear.Transposed(linear.Sum((3, 4), (3, 1), channels_last=True)), (3, 1)),
    (ChannelsLast(0, (4, 1, 2), (4, 2), [3]), (3, 4, 2)),
    (Depthwise(0, (5, 2, 1), STRIDED), (2, 4, 5)),
    (Depthwise(0, (6, 2, 1), SAME), (2, 4, 5)),
    (Depthwise(0, (2, 3, 1), Sliding((4,), (1,), (1,), (1,), ((0, 0),))), (3, 4)),
    (Take((3, 4), -2, np.array([3, 0, 3, 1, 1])), (3, 4)),
    (Gather((3, 3), -2, scatters=False), (3, 3)),
    (Gather((3, 3), -2, scatters=True), (3, 4)),
    (ForEachSample(), (3, 4)),
    (SharedContract(Contract("dq", "dk", "kq")), (3, 4), (3, 2)),
    (Multiply(), (3, 4), (3, 4)),
    (Contract("dhq", "dhk", "khq"), (3, 2, 4), (3, 2, 2)),
    (TANH, (3, 4)),
    (RELU, (3, 4)),
    (Max(-2, share_ties=False, keeps_channels=True), (3, 4)),
    (Max(-3, share_ties=True, keeps_channels=False), (3, 4)),
    (Softmax(-3), (3, 4)),
    (LogSoftmax(-2), (3, 4)),
    (Affine(0, (6, 1, 2), (4,), [3, 2]), (3, 4), (2, 4)),
    (Affine(0, (2, 3, 2), (), [2]), (6,)),
]
WITHOUT_DERIVATIVE = [(Fixed(np.sign), (3, 4)), (SharedOne(), (1,)), (LOOKUP, (1, 4))]


class Point:
    """An op at random inputs, with a random cotangent."""

    def __init__(self, op, *shapes):
        self.op, self.rng = op, np.random.default_rng(1)
        self.inputs = [self.rng.normal(size=(*shape, SAMPLES)) for shape in shapes]
        if op is LOOKUP:
            self.inputs = [self.rng.integers(op.rows, size=self.inputs[0].shape)]
        self.indices = (
            [self.rng.integers(3, size=(3, 4, SAMPLES))] if isinstance(op, Gather | ForEachSample) else []
        )
        self.kernel = self.matrix = None
        if isinstance(op, Winograd):
            self.kernel = self.rng.normal(size=(op.transform.shape[1] * op.channels + 1, op.groups, op.units))
            self.matrix = op.transformed(self.kernel)
        elif isinstance(op, WeightUse):
            self.kernel = self.matrix = self.rng.normal(size=(op.rows, op.groups, op.units))
        self.state = self.moved(0, 0)
        self.state.cotangent = self.cotangent = self.rng.normal(size=self.state.output.shape)

    def moved(self, index, shift):
        inputs = [x + shift if k == index else x for k, x in enumerate(self.inputs)]
        state = OpState(inputs, self.op.branch(self.inputs + self.indices), self.matrix)
        state.output = self.op.forward(state)
        return state

    def difference(self, function, index, direction):
        ahead, behind = (function(self.moved(index, sign * STEP * direction)) for sign in (1, -1))
        return (ahead - behind) / (2 * STEP)

    def directions(self):
        """Yield each input's index, three directions (3, *shape, N), and the tangents for those alone."""
        for index, x in enumerate(self.inputs):
            v = self.rng.normal(size=(3, *x.shape))
            yield index, v, [v if k == index else None for k in range(len(self.inputs))]


def points(cases):
    ids = [type(op).__name__ for op, *_ in cases]
    with np.errstate(invalid="ignore"):  # of a logarithm, whose test takes positive inputs
        return pytest.mark.parametrize("point", [Point(*case) for case in cases], ids=ids)


def test_no_op_is_left_out():
    modules = [
        importlib.import_module(f"{ops.__name__}.{m.name}") for m in pkgutil.iter_modules(ops.__path__)
    ]
    classes = {c for module in modules for _, c in inspect.getmembers(module, inspect.isclass)}
    concrete = {c for c in classes if issubclass(c, Op) and not inspect.isabstract(c)}
    assert concrete == {type(op) for op, *_ in CASES + WITHOUT_DERIVATIVE}
    assert all(isinstance(op, NotDifferentiable) for op, _ in WITHOUT_DERIVATIVE)


@points(CASES)
def test_the_tangent_is_the_difference_of_the_output(point):
    total, every = 0, []
    for index, v, tangents in point.directions():
        expected = np.array([point.difference(lambda state: state.output, index, one) for one in v])
        np.testing.assert_allclose(point.op.tangent(point.state, tangents), expected, atol=1e-8)
        total, every = total + expected, [*every, v]
    np.testing.assert_allclose(point.op.tangent(point.state, every), total, atol=1e-8)


@points(CASES)
def test_the_transpose_is_the_adjoint_of_the_tangent(point):
    for index, v, tangents in point.directions():
        pushed = point.op.tangent(point.state, tangents)
        u = point.rng.normal(size=pushed.shape)
        assert np.vdot(point.op.transpose(point.state, u, index), v) == pytest.approx(
            np.vdot(u, pushed), 1e-12
        )


@points(CASES)
def test_the_curvature_is_the_difference_of_the_transpose(point):
    op = point.op
    for index, v, tangents in point.directions():
        for towards in range(len(point.inputs)):
            found = op.curvature(point.state, tangents, towards) if op.curved else None
            expected = [
                point.difference(lambda state, k=towards: op.transpose(state, point.cotangent, k), index, one)
                for one in v
            ]
            np.testing.assert_allclose(0 if found is None else found, expected, atol=1e-8)


@points(CASES)
def test_the_squared_transpose_is_the_diagonal_of_the_second_derivative(point):
    """Of E(y) = <d, y - y0> + <D, (y - y0)^2> / 2."""
    op, diagonal = point.op, point.rng.normal(size=point.cotangent.shape)
    for index, x in enumerate(point.inputs):

        def gradient(state, index=index):
            return op.transpose(
                state, point.cotangent + diagonal * (state.output - point.state.output), index
            )

        units = np.eye(x.size).reshape(-1, *x.shape)
        expected = sum(unit * point.difference(gradient, index, unit) for unit in units)
        np.testing.assert_allclose(op.squared_transpose(point.state, diagonal, index), expected, atol=1e-8)


@points([case for case in CASES + WITHOUT_DERIVATIVE if isinstance(case[0], WeightUse)])
def test_the_rules_for_weights_follow_from_the_outputs_for_unit_matrices(point):
    op, d, shape = point.op, point.cotangent, point.kernel.shape
    units, gradient = np.eye(point.kernel.size).reshape(-1, *shape), op.weight_gradient(point.inputs, d)
    if is_winograd := isinstance(op, Winograd):
        units, gradient = op.transformed(units), op.untransformed(gradient)
    jacobian = op.apply(units, point.inputs).reshape(*shape, -1)
    np.testing.assert_allclose(gradient, jacobian @ d.ravel(), atol=1e-13)
    if not is_winograd:
        np.testing.assert_allclose(op.weight_diagonal(point.inputs, d), jacobian**2 @ d.ravel(), atol=1e-13)


def rules(op, state, v, u):
    """Return what each rule that a product uses gives, for tangents v and a cotangent u."""
    found = [op.tangent(state, v)]
    for towards in range(len(v)):
        found += [op.transpose(state, u, towards), op.curvature(state, v, towards)]
    if isinstance(op, WeightUse):
        found.append(op.weight_gradient(state.inputs, u))
    return [array for array in found if array is not None]


@points(CASES + [(f, (3, 4)) for f in (*ACTIVATIONS.values(), *FUNCTIONS.values(), power(-0.5))])
def test_no_op_widens_float32_or_minds_the_layout_and_its_residuals_are_enough(point):
    def narrow(x):
        return np.moveaxis(np.moveaxis(x, 0, -1).astype(np.float32, order="C"), -1, 0)

    op, inputs = point.op, [np.abs(x) if point.op.curved else x for x in point.inputs]
    states = []
    for convert in (np.asarray, narrow):
        given = [convert(x) for x in inputs]
        state = OpState(
            given,
            op.branch(given + point.indices),
            point.matrix is not None and point.matrix.astype(given[0].dtype),
        )
        state.output, state.cotangent = op.forward(state), convert(point.cotangent)
        states.append(state)
    v, u = [x for _, (x, *_), _ in point.directions()], point.rng.normal(size=point.cotangent.shape)
    expected = [states[0].output, *rules(op, states[0], v, u)]
    found = [states[1].output, *rules(op, op.residuals(states[1]), [narrow(x) for x in v], narrow(u))]
    for single, double in zip(found, expected, strict=True):
        assert single.dtype == np.float32
        np.testing.assert_allclose(single, double, atol=1e-5 * np.abs(double).max())


@points(CASES + WITHOUT_DERIVATIVE)
def test_an_op_pickles(point):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(point.op)).forward(point.state), point.state.output
    )
