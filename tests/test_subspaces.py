import jax.numpy as jnp
import numpy as np
import pytest
import torch
from agents import cart, established, verdicts
from equality import RECIPES, accuracies, network
from scipy import linalg, stats
from torch import nn

import worldprobe as wp

RNG = np.random.default_rng(0)
ROTATION = stats.ortho_group.rvs(12, random_state=0)
HIDDEN = RNG.normal(size=(2, 300, 12))
KINDS = {"torch": lambda x: torch.tensor(x).float(), "jax": jnp.asarray, "numpy": np.asarray}


def degrees(found, axes):
    return np.degrees(linalg.subspace_angles(found.directions.T, axes.T).max())


def planted(read, hidden=HIDDEN, kind="torch"):
    """A bench whose function undoes a rotation and reads what it hid, with its source."""
    back, base, source = map(KINDS[kind], (ROTATION.T, *(hidden @ ROTATION)))
    return wp.Forward(lambda x: read(x @ back), base), wp.Latent(), source


@pytest.mark.parametrize("kind", KINDS)
def test_a_planted_subspace_under_a_rotation(kind):
    found = wp.find_subspace(*planted(lambda h: h[:, :1] * h[:, 1:2] + h[:, 2:3] ** 2, kind=kind), rank=3, ranks=[1])
    assert found.directions.shape == (3, 12)
    assert degrees(found, ROTATION[:3]) < 1
    assert found.accuracy.value > 0.99
    assert found.found[1].estimate().value < 0.8
    assert "subspace" in established(found)


@pytest.mark.parametrize("kind", ["torch", "numpy"])
def test_a_louder_copy_that_nothing_reads(kind):
    hidden = HIDDEN.copy()
    hidden[..., 1] = 10 * hidden[..., 0]
    hidden[..., 2:] *= 0.01
    found = wp.find_subspace(*planted(lambda h: h[:, :1], hidden, kind))
    assert degrees(found, ROTATION[:1]) < 1
    assert found.angle > 30  # a probe leans on the copy


def test_the_subspace_of_one_variable_among_several_that_are_used():
    bench, site, source = planted(lambda h: h[:, :1] * h[:, 1:2] + h[:, 2:3])
    base, other = HIDDEN
    found = wp.find_subspace(bench, site, source, expected=other[:, 0] * base[:, 1] + base[:, 2])
    assert degrees(found, ROTATION[:1]) < 2


def test_a_sampled_unit_is_found_by_other_means():
    found = wp.find_subspace(*planted(lambda h: 3 * (h[:, :1] > 0).float() + 0.1 * h[:, 1:2]))
    assert degrees(found, ROTATION[:1]) < 10
    assert "gradient" in established(found)


def test_it_finds_nothing_where_nothing_is_carried():
    bench = wp.Forward(lambda x: x[:, :1], KINDS["torch"](HIDDEN[0]))
    unread = wp.find_subspace(bench, wp.Latent(units=[3, 4]), KINDS["torch"](HIDDEN[1]))
    assert verdicts(unread) == {"subspace": wp.Verdict.RULED_OUT}
    noise = wp.find_subspace(*planted(lambda h: torch.tanh(h)[:, :2]), expected=RNG.integers(2, size=300))
    assert "subspace" not in established(noise)


def test_refusals():
    with pytest.raises(wp.InputError, match="passes no gradient"):
        wp.find_subspace(wp.Decisions(cart()), wp.Latent())
    with pytest.raises(wp.InputError, match="only 12 directions"):
        wp.find_subspace(*planted(lambda h: h), rank=13)
    with pytest.raises(wp.InputError, match="expected= takes"):
        wp.find_subspace(*planted(lambda h: h), expected=np.zeros(7))


def test_the_untrained_control_leaves_the_model_as_it_was():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 1))
    before = [weight.clone() for weight in model.parameters()]
    base, source = map(KINDS["torch"], HIDDEN)
    found = wp.find_subspace(wp.Forward(model, base), wp.Layer("1"), source)
    assert degrees(found, before[2].detach().numpy()) < 1
    assert verdicts(found)["untrained"] is wp.Verdict.RULED_OUT  # any readout of one number has such a direction
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.heavy
def test_hierarchical_equality():
    """Some trained networks have no such subspace, and then a plain search finds none either."""
    ours, plain = np.transpose([accuracies(network(seed, *RECIPES["with weight decay"])) for seed in range(5)])
    assert np.median(ours) > 0.95
    assert (ours > plain - 0.03).all()


def test_an_aim_that_doing_nothing_meets_is_no_subspace():
    bench, site, source = planted(lambda h: h[:, :2])
    assert "subspace" not in established(wp.find_subspace(bench, site, source, expected=HIDDEN[0, :, :2].argmax(1)))
    noisy = HIDDEN[0, :, :2] + 0.01 * RNG.normal(size=(300, 2))
    assert "subspace" not in established(wp.find_subspace(bench, site, source, expected=noisy))
    assert verdicts(wp.find_subspace(bench, site, source, 12))["subspace"] is wp.Verdict.NOT_TESTED


def test_a_large_level_hides_nothing_and_a_nan_is_refused():
    base, source = np.random.default_rng(0).normal(size=(2, 200, 4))
    bench = wp.Forward(lambda x: 1e6 + 0.01 * x[:, :1], base)
    assert degrees(wp.find_subspace(bench, wp.Latent(), source), np.eye(4)[:1]) < 1
    source[7, 0] = np.nan
    with pytest.raises(wp.InputError, match="first in row 7"):
        wp.find_subspace(bench, wp.Latent(), source)


UNIT_SCALES = np.geomspace(1e-4, 1e6, 12)


def build_rescaled_search(read, kind, rotation=ROTATION):
    """Like `planted`, but the site's units have scales from 1e-4 to 1e6."""
    inverse, base, source = map(KINDS[kind], (rotation.T / UNIT_SCALES[:, None], *(HIDDEN @ rotation * UNIT_SCALES)))
    return wp.Forward(lambda x: read(x @ inverse), base), wp.Latent(), source


@pytest.mark.parametrize("kind", ["torch", "numpy"])
def test_unit_and_output_scales_do_not_hide_a_direction(kind):
    output_scales = KINDS[kind](np.array([1e-3, 1e3]))
    result = wp.find_subspace(*build_rescaled_search(lambda h: h[:, [0, 11]] * output_scales, kind, np.eye(12)), rank=2)
    assert result.accuracy.value > 0.999
    assert degrees(result, np.eye(12)[[0, 11]]) < 0.1
    assert "unit-scales" not in established(result)


@pytest.mark.parametrize("kind", ["torch", "numpy"])
def test_a_variable_is_found_when_only_standardised_units_make_it_orthogonal(kind):
    bench, site, source = build_rescaled_search(lambda h: h[:, :1] * h[:, 1:2] + h[:, 2:3], kind)
    base, other = HIDDEN
    expected = other[:, 0] * base[:, 1] + base[:, 2]
    result = wp.find_subspace(bench, site, source, expected=expected, ranks=[])
    assert result.accuracy.value > 0.99
    assert "unit-scales" in established(result)
    patch = wp.patch(bench, result.site, source, both_ways=False, controls=0).cases[0]
    assert np.corrcoef(patch.reading.metric, expected)[0, 1] > 0.99
