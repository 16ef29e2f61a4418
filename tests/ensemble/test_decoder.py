"""The decoder's pass, against its equations written out, differences and sampling."""

from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.engine.compute import Compute
from hesscli.ensemble import candidates
from hesscli.ensemble.decoder import Decoder
from hesscli.ensemble.moments import Gaussians
from hesscli.loaders.keras.lowering import lower
from tests.ensemble.problems import SOURCE_PROBLEMS
from tests.ensemble.test_cost import assert_chunks_change_nothing, assert_gradient_matches_differences

each_rule = pytest.mark.parametrize("rule", ["gauss-hermite", "taylor"])


def random_ensemble(rng, variance, rule="gauss-hermite", chunk_rows=5):
    """Three sources, four units, five columns and nine rows."""
    settings = candidates.FactorSettings(3, 4, rule=rule)
    start = next(candidates.with_sources(rng.normal(size=(5, 9)), 3, settings)).learned.ensemble
    observations = replace(start.observations, compute=Compute(chunk_rows=chunk_rows))
    start = replace(start, observations=observations, noise=candidates.scale_prior(rng.uniform(0.1, 1, 5)))
    size = len(start.unknowns.mean)
    return start.at(Gaussians(rng.normal(size=size), variance * rng.uniform(0.1, 1, size)))


def only_pass(ensemble):
    decoder = Decoder(ensemble.observations, ensemble.unknowns, ensemble.noise.precision)
    (passed,) = decoder.map(lambda passed, _: passed)
    return passed


def parts(flat):
    """Return U, a, B, b and the sources of `random_ensemble`, from values along the last axis."""
    shapes = (3, 4), (4,), (4, 5), (5,), (3, 9)
    pieces = np.split(flat, [12, 16, 36, 41], axis=-1)
    return [piece.reshape(*flat.shape[:-1], *shape) for piece, shape in zip(pieces, shapes, strict=True)]


def through_tanh(m, v, rule):
    if rule == "taylor":
        h, slope = np.tanh(m), np.cosh(m) ** -2
        return h - h * slope * v, slope**2 * v
    weights, values = np.array([4, 1, 1]) / 6, np.tanh([m, m + np.sqrt(3 * v), m - np.sqrt(3 * v)])
    return weights @ values, weights @ (values - weights @ values) ** 2


def output_moments(unknowns, row, rule):
    """Return m(f) and v(f) of one row, by the equations of the manual."""
    (m_u, m_a, m_b, m_c, m_s), (v_u, v_a, v_b, v_c, v_s) = map(parts, unknowns)
    m_s, v_s = m_s[:, row], v_s[:, row]

    def whole(u, jacobian):
        return u + jacobian**2 @ v_s

    def affine(m, u, jacobian, m_w, v_w, m_bias, v_bias):
        return m_w @ m + m_bias, m_w**2 @ u + v_w @ (m**2 + whole(u, jacobian)) + v_bias, m_w @ jacobian

    m, u, jacobian = affine(m_s, np.zeros(3), np.eye(3), m_u.T, v_u.T, m_a, v_a)
    v = whole(u, jacobian)
    m_z, v_z = through_tanh(m, v, rule)
    d, r = np.sqrt(v_z / v), np.minimum(abs(m) / v, 4)
    allowance = (m_z - np.tanh(m)) ** 2 + np.exp(r**2 * v / 2 - r * abs(m)) * v**3 / (3 + 1.5 * v**3)
    m, u, jacobian = affine(m_z, d**2 * u + allowance, d[:, None] * jacobian, m_b.T, v_b.T, m_c, v_c)
    return m, whole(u, jacobian)


@each_rule
@pytest.mark.parametrize("variance", [0.01, 0.5])
def test_the_misfit_follows_the_equations(rule, variance):
    ensemble = random_ensemble(np.random.default_rng(1), variance, rule, chunk_rows=9)
    mean, spread = np.stack([output_moments(ensemble.unknowns, row, rule) for row in range(9)], -1)
    misfits = (ensemble.observations.targets - mean) ** 2 + spread
    assert ensemble.misfit == pytest.approx(misfits.sum(1), rel=1e-11)
    constant = parts(ensemble.unknowns.variance)[3][:, None]
    expected = ensemble.noise.precision @ (misfits - constant) / 2
    assert only_pass(ensemble).row_costs() == pytest.approx(expected, rel=1e-11)


@each_rule
@pytest.mark.parametrize("variance", [0.01, 0.5])
def test_the_gradient_against_differences(rule, variance):
    rng = np.random.default_rng(0)
    assert_gradient_matches_differences(random_ensemble(rng, variance, rule), rng)


def test_chunks_change_nothing():
    assert_chunks_change_nothing(random_ensemble(np.random.default_rng(3), 0.1, chunk_rows=9))


@each_rule
def test_the_moments_of_a_narrow_posterior_against_sampling(rule):
    rng = np.random.default_rng(4)
    ensemble = random_ensemble(rng, 1e-3, rule, chunk_rows=9)
    (mean, variance), passed = ensemble.unknowns, only_pass(ensemble)
    shifts = np.sqrt(variance) * rng.normal(size=(20_000, mean.size))
    u, a, b, c, s = parts(mean + np.vstack([shifts, -shifts]))
    outputs = b.mT @ np.tanh(u.mT @ s + a[..., None]) + c[..., None]
    # The moments are right to first order in the variances, and 20,000 draws give a variance to 1%.
    assert passed.errors + passed.targets == pytest.approx(outputs.mean(0), abs=2e-4)
    assert ensemble.misfit - (passed.errors**2).sum(1) == pytest.approx(outputs.var(0).sum(1), rel=0.03)


def variances_of_a_sum(kernel, bias, source_variance, rule):
    """Return v(f) for f = sum(tanh(kernel s + bias)) with m(s) = 0: the decoder's, and from sampling."""
    model = candidates.decoder(np.array([kernel]), np.array(bias), np.ones((len(bias), 1)), np.zeros(1))
    start = candidates.starting_ensemble(lower(model, [(1,)]), np.array([[0.0, 1]]), np.zeros((1, 2)), rule)
    variance = np.r_[np.full(start.observations.weight_count, 1e-30), source_variance, source_variance]
    ensemble = start.at(Gaussians(start.unknowns.mean, variance))
    draws = np.sqrt(source_variance) * np.random.default_rng(0).normal(size=(200_000, 1))
    sampled = np.tanh(draws * kernel + bias).sum(1).var()
    return (ensemble.misfit[0] - (only_pass(ensemble).errors ** 2).sum()) / 2, sampled


@each_rule
def test_paths_from_one_source_cancel_and_their_curvatures_are_allowed_for(rule):
    """Each unit has a variance of 4e-3. Two add 2 (2 shift)^2 at second order, and 2 shift^2 is allowed."""
    found, sampled = variances_of_a_sum([1.0, -1.0], [0.7, 0.7], 0.01, rule)
    assert found == pytest.approx(sampled / 4, rel=0.1)


@each_rule
@pytest.mark.parametrize(("bias", "variance"), [(4.0, 1.0), (6.0, 4.0), (10.0, 16.0)])
def test_a_wide_saturated_unit_cannot_hide_its_variance(rule, bias, variance):
    """The allowance has the right exponent and a rough factor. Without it the last two are far outside."""
    found, sampled = variances_of_a_sum([1.0], [bias], variance, rule)
    assert sampled / 10 < found < 10 * sampled


def test_factor_learns_by_the_rule_that_was_asked_for():
    rows, options = SOURCE_PROBLEMS["coil"].rows(0)[:100], {"sources": 1, "hidden": 5, "restarts": 1}
    usual, taylor = (hesscli.factor(rows, moments=rule, **options) for rule in ("gauss-hermite", "taylor"))
    assert taylor.factors.run.rule == "taylor" and taylor.costs[-1] != usual.costs[-1]
    assert taylor.factors.run.moments_hold and taylor.noise_std == pytest.approx(0.05, abs=0.015)
