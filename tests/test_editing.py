from dataclasses import replace

import numpy as np
import pytest
import torch
from agents import cart, cart_step, established, steering
from test_backends import DEVICES, Recurrent, jax_cart

import worldprobe as wp
from worldprobe import Verdict

RNG = np.random.default_rng(0)
X, OTHER = RNG.normal(1, 1, (2, 200, 4))
WEIGHTS = np.array([3.0, -1.0, 0.0, 0.5])
LINEAR = wp.Forward(lambda x: x @ WEIGHTS, X, reference=OTHER)
DATA = wp.collect(cart(), 90)


def with_spare_coordinate(subject):
    """The latent gains a third coordinate, a function of time, that nothing reads."""
    return subject.with_parts(
        observe=lambda z, a, o: np.column_stack([o, np.zeros(len(o)) if z is None else (z[:, 2] + 1) % 3]),
        predict=lambda z, a: np.column_stack([cart_step(z, a), z[:, 2]]),
    )


def test_ablations_of_a_linear_function_have_their_closed_form():
    result = wp.ablate(LINEAR, wp.Latent(each=1))
    assert result.matrix("zero")[0] == pytest.approx(-WEIGHTS * X.mean(0))
    assert result.matrix("mean")[0] == pytest.approx(WEIGHTS * (OTHER.mean(0) - X.mean(0)))
    assert result["latent[0]", "resample"].change.std() == pytest.approx(3 * np.sqrt(2), rel=0.15)
    assert all(case.removed for case in result.cases)
    assert result["latent[2]", "zero"].random_effect > 0
    assert not {"redundancy", "sham"} & established(result)
    assert len(result.to_frame()) == 1 + 3 * (4 + 6 + 1)


def test_directions_and_subspaces():
    along, across = wp.Latent(directions=2 * WEIGHTS), wp.Latent(directions=[[1, 3, 0, 0], [0, 0, 1, 0]])
    result = wp.ablate(LINEAR, {"along": along, "across": across}, "zero")
    assert result["along", "zero"].reading.metric == pytest.approx(0)
    assert result["across", "zero"].change == pytest.approx(0)


def test_a_per_class_mean_is_caught():
    labels = X[:, 0] > 1
    tamper = np.array([X[labels == label, 0].mean() for label in labels])[:, None]
    result = wp.ablate(LINEAR, wp.Latent(units=0), "mean", values={"by class": tamper})
    assert result["latent[0]", "mean"].removed
    assert [claim.check for claim in result.claims if claim.verdict is Verdict.INVALID] == ["removal"]


def test_edits_that_leave_the_data_are_marked():
    result = wp.ablate(wp.Forward(lambda x: x[:, 0], X + 30, reference=OTHER + 30), wp.Latent(units=0))
    assert result["latent[0]", "zero"].off_support == 1
    assert result["latent[0]", "resample"].off_support < 0.2


def test_an_unrepeatable_function_fails_the_sham():
    result = wp.ablate(wp.Forward(lambda x: x[:, 0] + RNG.normal(size=len(x)), X), wp.Latent(units=0))
    assert [(claim.check, claim.verdict) for claim in result.claims] == [("sham", Verdict.INVALID)]


class TwoPaths(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.backup = (torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh()) for _ in range(2))
        self.head = torch.nn.Linear(8, 2)

    def forward(self, x, keep=(1, 1)):
        return self.head(keep[0] * self.main(x) + keep[1] * self.backup(x))


def test_a_trained_backup_path_shows_only_in_the_joint_ablation():
    torch.manual_seed(0)
    network, x = TwoPaths(), torch.randn(3000, 4)
    labels, optimiser = (x[:, 0] + x[:, 1] > 0).long(), torch.optim.Adam(network.parameters(), 0.03)
    for step in range(300):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(x[:500], [(1, 0), (0, 1), (1, 1)][step % 3]), labels[:500]).backward()
        optimiser.step()
    bench = wp.Forward(network, x[500:], lambda logits: logits.argmax(1) == labels[500:], reference=x[:500])
    result = wp.ablate(bench, [wp.Layer("main"), wp.Layer("backup")], "mean")
    verdicts = [claim.verdict for claim in result.claims if claim.check == "necessity"]
    assert verdicts == [Verdict.RULED_OUT, Verdict.RULED_OUT, Verdict.ESTABLISHED]
    assert "redundancy" in established(result)


def test_patching_carries_each_units_share_in_both_directions():
    result = wp.patch(LINEAR, wp.Latent(each=1), source=X + 1)
    assert result.matrix()[0] == pytest.approx(WEIGHTS / WEIGHTS.sum())
    assert result.matrix("base into source")[0] == pytest.approx(WEIGHTS / WEIGHTS.sum())
    with pytest.raises(wp.InputError, match="no difference"):
        wp.patch(LINEAR, wp.Latent(), source=X)


def test_an_edit_acts_at_one_step_or_persists_in_imagination():
    def final_speed(at):
        bench = wp.Imagined(cart(), DATA, horizon=4, at=at, metric=lambda latents: latents[-1][:, 1])
        pushes = 0.3 * DATA.actions[bench.starts.moves[:, None] + np.arange(4), 0]
        return wp.ablate(bench, wp.Latent(units=1), "zero").cases[0].reading.metric, pushes

    for at in (0, 3):
        speed, pushes = final_speed(at)
        assert speed == pytest.approx(pushes[:, at:].sum(1))
    assert not final_speed(None)[0].any()


def test_closed_loop_ablation_tells_used_from_unused_and_once_from_always():
    subject, sites = with_spare_coordinate(cart()), {"speed": wp.Latent(units=1), "spare": wp.Latent(units=2)}
    always, once = (
        wp.ablate(wp.ClosedLoop(subject, 40, at=at), sites, "mean", joint=[], controls=0) for at in (None, 3)
    )
    assert always["speed", "mean"].effect.high < once["speed", "mean"].effect.low
    assert once["speed", "mean"].change.any()
    assert not always["spare", "mean"].change.any()
    with pytest.raises(wp.InputError, match="longest episode"):
        wp.ablate(wp.ClosedLoop(subject, 4, at=99), sites)


def test_closed_loop_patching_from_a_sound_twin_repairs_the_broken_coordinate():
    sound = steering(cart())
    broken = sound.with_parts(observe=lambda z, a, o: o * [1, 0])
    result = wp.patch(wp.ClosedLoop(broken, 30), {"all": wp.Latent()}, source=sound, controls=0)
    assert result["all"].restored().value == pytest.approx(1)


@pytest.mark.parametrize("device", DEVICES)
def test_a_stochastic_recurrent_torch_model(device):
    subject = Recurrent().to(device).subject()
    sites = {"memory": wp.Latent("memory"), "cell": wp.Layer("cell", units=[0, 1]), "state": wp.Latent("state")}
    for bench in (wp.Imagined(subject, DATA), wp.Decisions(subject, DATA, banks=1), wp.ClosedLoop(subject, 6)):
        result = wp.ablate(bench, sites, "resample", joint=[], controls=1)
        assert result.sham is None
        assert [bool(case.change.any()) for case in result.cases] == [False, False, True]


def test_a_jax_model():
    result = wp.ablate(wp.Imagined(jax_cart(1.0), DATA), [wp.Latent(units=1), wp.Latent(directions=[1, 1])], joint=[])
    assert result.sham is None
    assert all(case.effect.low > 0 for case in result.cases)


def test_matched_states_and_a_dose_sweep():
    subject = replace(with_spare_coordinate(cart()), planner=None, policy=lambda z: -0.1 * z[:, :1] - 0.1 * z[:, 1:2])
    base, source = wp.match(DATA[:45], on=["position"], differ="speed", pairs=20)
    gap = DATA.states[source.frames] - DATA.states[base.frames]
    assert np.abs(gap[:, 0]).max() < 0.05 < 0.15 < gap[:, 1].min()
    result = wp.dose_sweep(wp.Decisions(subject, base), wp.Latent(units=1), source, [0, 0.5, 1, 2, 40])
    assert (result.response() - result.response()[0])[:4] == pytest.approx(-0.1 * gap[:, 1].mean() * result.doses[:4])
    assert all(not reading.metric.any() for reading in result.sham)
    assert result.off_support[0] < 0.2 < 0.9 < result.off_support[-1]
    assert any(trace.name == "random directions" for trace in result.plot().data)


def test_the_eraser_leaves_no_covariance_and_moves_less_than_a_projection():
    features = RNG.normal(size=(500, 5)) @ RNG.normal(size=(5, 5))
    concept = features[:, :1] + RNG.normal(size=(500, 1))
    erased, centred = wp.Eraser.fit(features, concept)(features), features - features.mean(0)
    along = centred.T @ concept
    assert np.abs((erased - erased.mean(0)).T @ concept).max() < 1e-8 < np.abs(along).max()
    assert ((erased - features) ** 2).sum() <= ((centred @ along @ along.T / (along.T @ along)) ** 2).sum()


def test_decodable_is_not_used():
    subject = with_spare_coordinate(cart())
    result = wp.usage(subject, {"speed": DATA.states[:, 1], "beat": DATA.frame_step % 3}, DATA, runs=40, controls=1)
    speed, beat = result.uses["speed"], result.uses["beat"]
    assert min(speed.before.score().value, beat.before.score().value) > 0.95
    assert speed.erased
    assert beat.erased
    assert speed.effects[1].high < 0
    used = [claim.verdict is Verdict.ESTABLISHED for claim in result.claims if claim.check == "used"]
    assert used == [True, True, False, False]


def test_a_class_that_is_faint_in_every_unit_is_still_caught():
    labels = np.arange(400) % 2
    x = RNG.normal(size=(400, 64)) + 0.4 * labels[:, None]
    tamper = np.array([x[labels == label].mean(0) for label in labels])
    assert not wp.ablate(wp.Forward(lambda v: v.sum(1), x), wp.Latent(), [], values={"class": tamper}).cases[0].removed


def test_effects_that_the_mean_would_hide():
    def summary(function):
        return wp.ablate(wp.Forward(function, X - X.mean(0)), wp.Latent(units=0), "zero").claims[0].summary

    assert "NaN" in summary(lambda x: x[:, 0] / x[:, 0])
    assert "both directions" in summary(lambda x: x[:, 0])


def test_oblique_directions_and_unsorted_units():
    sites = {"a": wp.Latent(directions=[1, 0, 0, 0]), "b": wp.Latent(directions=[1, 1, 0, 0])}
    assert wp.ablate(LINEAR, sites, "zero")["a + b", "zero"].reading.metric == pytest.approx(0.5 * X[:, 3])
    given = wp.ablate(LINEAR, wp.Latent(units=[3, 1, 0]), [], values={"v": [2, 0, 1]})
    assert given.cases[0].reading.metric == pytest.approx(4)


def test_a_layer_is_patched_from_a_twin_network():
    base, twin = Recurrent(), Recurrent()
    twin.cell.weight_ih.data *= -3
    bench = wp.Imagined(base.subject(), DATA, metric=lambda latents: latents[-1]["memory"][:, 0])
    assert wp.patch(bench, wp.Layer("cell"), twin.subject())["cell"].restored().value == pytest.approx(1)


def get_witnesses(ablation):
    return {(panel.site, panel.kind): panel.witness for panel in ablation.workbench().panels}


@pytest.mark.parametrize(("scale", "dtype"), [(1.0, np.float32), (1e-11, np.float64)])
def test_information_is_gone_only_where_a_varying_site_became_constant(scale, dtype):
    inputs = (scale * np.column_stack([X[:, 0], np.full(len(X), 0.1)])).astype(dtype)
    sites = {"varying": wp.Latent(units=0), "constant": wp.Latent(units=1), "oblique": wp.Latent(directions=[1, 2])}
    bench = wp.Forward(lambda x: x.sum(1), inputs)
    result = wp.ablate(bench, sites, source=inputs[::-1].copy(), joint=[])
    witnesses = get_witnesses(result)
    gone = {key for key, witness in witnesses.items() if "information is gone" in witness}
    assert gone == {(site, kind) for site in ("varying", "oblique") for kind in ("zero", "mean")}
    assert "swapped" in witnesses["varying", "resample"]
    assert "swapped" in witnesses["varying", "patch"]
    assert "only changed its value" in witnesses["constant", "zero"]
    assert all("changed nothing" in witnesses["constant", kind] for kind in ("mean", "resample", "patch"))
    untested = [c.summary for c in result.claims if c.check == "necessity" and c.verdict is Verdict.NOT_TESTED]
    assert untested == ["It was not tested whether variation in constant matters."] * 3


def test_swapping_two_rows_is_not_reported_as_zero_retention():
    inputs = np.array([[2.0], [0.0]])
    (case,) = wp.ablate(wp.Forward(lambda x: x[:, 0], inputs), wp.Latent(), [], values={"swap": inputs[::-1]}).cases
    assert np.isnan(case.retained)
    assert "too few inputs" in case.witness


def test_the_workbench_says_when_other_units_duplicate_a_site():
    bench = wp.Forward(lambda x: x.sum(1), X[:, [0, 0, 1]])
    witnesses = get_witnesses(wp.ablate(bench, wp.Latent(each=1), "mean", joint=[]))
    assert "Other units still predict 100%" in witnesses["latent[0]", "mean"]
    assert "Other units" not in witnesses["latent[2]", "mean"]


def test_a_dose_sweep_between_equal_values_tests_nothing():
    source = np.column_stack([X[:, :1], X[::-1, 1:]])
    same, different = (wp.dose_sweep(LINEAR, wp.Latent(units=unit), source).claims[0] for unit in (0, 1))
    assert same.verdict is Verdict.NOT_TESTED
    assert different.verdict is Verdict.ESTABLISHED


def test_a_sweep_shows_a_unit_whose_mean_effect_is_zero():
    inputs = np.random.default_rng(0).normal(size=(64, 40))
    bench = wp.Forward(lambda x: 10 * x[:, -1] + 0.01 * (x[:, :-1] ** 2).sum(1), inputs)
    assert wp.ablate(bench, wp.Latent(each=1), "mean").workbench().panels[0].site == "latent[39]"
