import copy

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from agents import cart, established, verdicts
from torch import nn

import worldprobe as wp

RNG = np.random.default_rng(0)
BASE, SOURCE = torch.tensor(RNG.normal(size=(2, 32, 6)), dtype=torch.float32)
LOGS = wp.collect(cart(), 40)


def network(*between):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 20), *between, nn.Linear(20, 20), nn.Linear(20, 3))


def exact(*arguments):
    return wp.patch(*arguments, both_ways=False, controls=0).matrix()


@pytest.mark.parametrize("metric", [None, lambda y: y[:, 0] - y[:, 2], lambda y: y[:, 1].sum()])
@pytest.mark.parametrize(
    "sites",
    [
        [wp.Layer("0", each=1), wp.Layer("1", each=1)],
        wp.Latent(each=2),
        wp.Layer("0", directions=RNG.normal(size=(2, 20))),
        {"both": [wp.Layer("0", units=[1, 2]), wp.Layer("1", units=3)]},
    ],
)
def test_it_equals_patching_on_a_linear_network(sites, metric):
    bench = wp.Forward(model := network(), BASE, metric)
    found = wp.attribute(bench, sites, SOURCE)
    assert found.matrix() == pytest.approx(exact(bench, sites, SOURCE), abs=1e-4)
    assert not {"linearity", "gradient"} & established(found)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("arrays", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("at", [0, 2, None])
def test_it_equals_patching_in_a_linear_rollout(arrays, at):
    convert = {"numpy": np.asarray, "torch": lambda w: torch.tensor(w).float(), "jax": jnp.asarray}[arrays]
    mixing, push = convert(np.array([[0.9, 0.3], [-0.4, 0.8]])), convert(np.array([[0.1, 0.2]]))
    subject = wp.Subject(wp.WorldModel(predict=lambda z, a: z @ mixing + a @ push, arrays=arrays), episodes=LOGS)
    bench = wp.Imagined(subject, horizon=3, at=at)
    found = wp.attribute(bench, wp.Latent(each=1))
    assert found.matrix() == pytest.approx(exact(bench, wp.Latent(each=1)), abs=1e-4)
    assert ("gradient" in established(found)) == (arrays == "numpy")
    if at is None and arrays != "numpy":
        assert found.by_step()["latent[1]"].shape == (4,)


def test_many_units_that_remember_are_not_counted_at_every_step():
    torch.manual_seed(0)
    cell, head, inputs = nn.Linear(40, 40), nn.Linear(40, 1), torch.randn(2, 256, 40)
    cell.weight.data = 0.2 * cell.weight.data + torch.eye(40)
    bench = wp.Forward(lambda z: head(cell(cell(cell(z)))), inputs[0])
    sweep = bench, wp.Layer(cell, each=1), inputs[1]
    assert wp.attribute(*sweep).matrix() == pytest.approx(exact(*sweep), abs=0.01)


def test_a_jax_function():
    weights = jnp.asarray(RNG.normal(size=(6, 2)))
    sweep = wp.Forward(lambda x: x @ weights, jnp.asarray(BASE.numpy())), wp.Latent(each=1), jnp.asarray(SOURCE.numpy())
    found = wp.attribute(*sweep)
    assert found.matrix() == pytest.approx(exact(*sweep), abs=1e-4)
    assert "gradient" not in established(found)


def test_it_says_where_a_unit_saturates():
    bench = wp.Forward(lambda x: torch.tanh(x[:, :1]) + 0.2 * x[:, 1:2], torch.full((32, 2), -3.0))
    found = wp.attribute(bench, wp.Latent(each=1), torch.full((32, 2), 3.0))
    (failure,) = (claim for claim in found.claims if claim.check == "linearity")
    assert failure.verdict is wp.Verdict.ESTABLISHED
    assert "1 of the 2 sites checked: latent[0]" in failure.summary


@pytest.mark.parametrize("cut", [lambda x: (x > 0).float(), torch.Tensor.detach, lambda x: torch.tensor(x.numpy())])
def test_a_zero_gradient_is_never_no_effect(cut):
    sweep = wp.Forward(lambda x: 3 * cut(x[:, :1]) + x[:, 1:2], BASE), wp.Latent(each=1), SOURCE
    found = wp.attribute(*sweep, controls=0)
    assert found.matrix() == pytest.approx(exact(*sweep), abs=1e-4)
    assert "gradient" in established(found)


def test_it_finds_nothing_at_units_that_nothing_reads():
    found = wp.attribute(wp.Forward(lambda x: x[:, :1], BASE), wp.Latent(units=[2, 3], each=1), SOURCE)
    assert not found.matrix().any()
    assert verdicts(found) == {"patch": wp.Verdict.RULED_OUT}


def test_positions_that_an_edit_cannot_reach_are_skipped_with_no_change_to_the_result():
    class Mixing(nn.Linear):  # it looks like a layer that treats positions apart
        def forward(self, x):
            return super().forward(x).cumsum(-2)

    torch.manual_seed(0)
    first, second = nn.Linear(256, 256), Mixing(256, 256)
    first.is_causal = True

    def model(x):
        return second(first(first(x).cumsum(1)))[:, -1, :4]

    base = torch.randn(150, 8, 256)
    source = torch.cat([base[:, :6], torch.randn(150, 2, 256)], 1)
    sweep = wp.Forward(model, base), wp.Layer(first, call=0, each=8), source
    plainly = [
        wp.patch(sweep[0], wp.Layer(first, call=0, units=np.s_[i : i + 8]), source, controls=0, both_ways=False)
        for i in (0, 8)
    ]
    for found in (exact(*sweep), wp.attribute(*sweep).matrix()):
        assert found[0, :2] == pytest.approx([one.matrix().item() for one in plainly], abs=1e-4)


def test_a_step_that_no_gradient_reaches():
    subject = wp.Subject(wp.WorldModel(predict=lambda z, a: (8 * z + a).round() / 8, arrays="torch"), episodes=LOGS)
    sweep = wp.Imagined(subject, horizon=2), wp.Latent(each=1)
    found = wp.attribute(*sweep)
    assert np.isnan(found.by_step()["latent[0]"]).tolist() == [True, True, False]
    assert found.matrix() == pytest.approx(exact(*sweep))


def test_a_layer_that_is_called_on_several_shapes():
    layer = network()[1]
    sweep = wp.Forward(lambda x: layer(layer(x)[:, None].expand(-1, 3, -1)).sum(1), BASE.repeat(1, 4)[:, :20])
    sweep = sweep, wp.Layer(layer, each=5), SOURCE.repeat(1, 4)[:, :20]
    assert wp.attribute(*sweep).matrix() == pytest.approx(exact(*sweep), abs=1e-4)


def test_a_site_that_is_the_same_in_both_runs_is_not_cleared():
    source = torch.cat([BASE[:, :2], SOURCE[:, 2:]], 1)
    bench = wp.Forward(lambda x: 5 * x[:, :1] + x[:, 2:3], BASE)
    assert verdicts(wp.attribute(bench, wp.Latent(units=0), source))["patch"] is wp.Verdict.NOT_TESTED
    assert verdicts(wp.find_subspace(bench, wp.Latent(units=[0, 1]), source)) == {"subspace": wp.Verdict.NOT_TESTED}


def test_a_model_that_keeps_things_is_left_with_no_graph():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.mean.lerp_(x.mean(0), 0.01)
            self.last = x
            return super().forward(x)

    model = Keeping(6, 2)
    model.register_buffer("mean", torch.zeros(6))
    wp.attribute(wp.Forward(model, BASE), wp.Latent(each=1), SOURCE)
    assert not copy.deepcopy(model).mean.any()


def build_saturated_sweep(width, weights_by_unit, base_value=-6.0, source_value=6.0):
    """Return a sweep over `tanh(x) @ weights`, and its exact shares. The given units saturate in both runs."""
    rng = np.random.default_rng(1)
    weights, base = np.full(width, 6.4 / width), 0.05 * rng.normal(size=(64, width))
    source = base + 0.1 * rng.random(width)
    for unit, weight in weights_by_unit.items():
        weights[unit], base[:, unit], source[:, unit] = weight, base_value, source_value
    effects = (np.tanh(source) - np.tanh(base)).mean(0) * weights
    bench = wp.Forward(lambda x: torch.tanh(x) @ torch.tensor(weights), torch.tensor(base))
    return (bench, wp.Latent(each=1), torch.tensor(source)), effects / effects.sum()


@pytest.mark.parametrize(
    ("width", "weights_by_unit", "source_value"),
    [(64, {7: 5.0}, 6.0), (512, {300: 0.1}, 90.0), (256, {10: 3.0, 11: -3.0}, 6.0)],
    ids=["dominant", "asymmetric", "cancelling"],
)
def test_group_tests_find_saturated_sites(width, weights_by_unit, source_value):
    sweep, expected = build_saturated_sweep(width, weights_by_unit, source_value=source_value)
    result = wp.attribute(*sweep)
    assert result.matrix()[0] == pytest.approx(expected, abs=1e-3)
    assert all(f"latent[{unit}]" in result.claims[0].summary for unit in weights_by_unit)
    assert np.isnan(result.by_step()[f"latent[{min(weights_by_unit)}]"]).all()
    assert len(result.checked) < 16
    assert abs(wp.attribute(*sweep, controls=0).matrix()[0, min(weights_by_unit)]) < 1e-2


def test_many_small_saturated_sites_are_not_reported_as_agreement():
    sweep, _ = build_saturated_sweep(1024, dict.fromkeys(range(0, 1024, 2), 0.001))
    result = wp.attribute(*sweep)
    assert verdicts(result)["estimates"] is wp.Verdict.INCONCLUSIVE
    assert verdicts(result).get("linearity") is not wp.Verdict.RULED_OUT


def test_accurate_estimates_need_no_bisection():
    sweep, expected = build_saturated_sweep(512, {})
    result = wp.attribute(*sweep)
    assert result.matrix()[0] == pytest.approx(expected, abs=1e-4)
    assert verdicts(result)["linearity"] is wp.Verdict.RULED_OUT
    assert len(result.checked) < 8  # A corrected share can change which sites are the strongest four.
