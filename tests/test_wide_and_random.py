"""Instruments give the same answers on both sides of each size limit, and on models that are rightly random."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from agents import Cart, cart, cart_step, established, steering, verdicts

import worldprobe as wp
from worldprobe.evidence.experience import Projection
from worldprobe.interpret.probing import sources

LOGS = wp.collect(cart(), 60)
ESTABLISHED = wp.Verdict.ESTABLISHED


@pytest.mark.parametrize("width", [100, 500, 544, 3000])
@pytest.mark.parametrize("rank", [1, 6])
def test_effective_rank_at_any_width(width, rank):
    rng = np.random.default_rng(0)
    frames = rng.normal(size=(10, 61, rank)).repeat(-(-width // rank), 2)[..., :width]
    frames = (frames + 0.01 * rng.normal(size=frames.shape)) * rng.lognormal(0, 3, width)
    logs = [wp.Episode(seen, np.ones((60, 1))) for seen in frames]
    found = wp.vitals(wp.WorldModel(predict=lambda z, a: z, observe=lambda z, a, o: o), logs)
    assert found["worldprobe/effective_rank"] == pytest.approx(rank, rel=0.05)


def padded(width, quiet=1e-3, keep=(1, 1)):
    """The cart's state, faintly, beside loud noise."""

    def observe(latent, action, seen, rng):
        return np.hstack([rng.normal(size=(len(seen), width - 2)), quiet * seen * keep])

    return wp.Subject(wp.WorldModel(observe=observe, predict=lambda z, a: z), episodes=LOGS)


@pytest.mark.parametrize("width", [300, 1100])
def test_a_quiet_unit_is_not_lost_in_a_wide_latent(width):
    subject = replace(padded(width), episodes=wp.collect(cart(), 300))
    assert "sufficiency" not in established(wp.sufficiency(subject))
    assert "sufficiency" in established(
        wp.sufficiency(subject.with_parts(observe=padded(width, keep=(1, 0)).model.observe))
    )


def test_a_probe_that_cannot_see_the_whole_site_rules_nothing_out(monkeypatch):
    logs = wp.collect(cart(), 300)
    assert wp.probe(padded(200), ["speed"], logs)["speed"].score().value > 0.99
    assert verdicts(wp.probe(padded(20, keep=(0, 0)), ["speed"], logs))["decodable"] is wp.Verdict.RULED_OUT
    monkeypatch.setattr(sources, "WIDEST", 2)
    assert verdicts(wp.probe(padded(200), ["speed"], logs))["decodable"] is not wp.Verdict.RULED_OUT
    with pytest.raises(wp.InputError, match="path="):
        wp.usage(padded(200), ["speed"], logs)


def test_a_projection_keeps_channels_of_any_units():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(500, 3)).repeat(60, 1) * np.repeat([1e3, 1, 1e-3], 60) + 1e-6 * rng.normal(
        size=(500, 180)
    )
    projection = Projection.fit(values, 3)
    assert (projection.restore(projection(values)) - values)[:, -1].std() < 1e-5


@pytest.mark.parametrize("width", [100, 600])
def test_channels_of_a_wide_observation_keep_their_names_and_wraps(width):
    rng = np.random.default_rng(0)
    frames = rng.normal(size=(20, 41, width))
    frames[..., -1] = (rng.uniform(0, 6, (20, 1)) + 0.3 * np.arange(41)) % (2 * np.pi)
    logs, last = [wp.Episode(seen, np.ones((40, 1))) for seen in frames], f"observation[{width - 1}]"
    assert last in next(claim.summary for claim in wp.inspect(logs).claims if claim.check == "angle-wraps")
    assert len(wp.match(logs, on=[last], pairs=8)[0]) == 8


@pytest.mark.parametrize("width", [100, 200])
def test_a_patch_is_seen_in_any_output(width):
    model = wp.WorldModel(observe=lambda z, a, o: np.pad(o, ((0, 0), (width - 2, 0))), predict=lambda z, a: z)
    bench = wp.Imagined(wp.Subject(model, episodes=LOGS))
    assert wp.patch(bench, wp.Latent(units=[width - 2, width - 1])).cases[0].restored().value == pytest.approx(1)
    broken = wp.Forward(
        lambda x: np.where(np.arange(width) == width - 1, 1 / x, x), np.ones((8, width)), lambda y: y[:, 0]
    )
    assert "NaN or infinite" in str(wp.ablate(broken, wp.Latent(units=width - 1), "zero"))


@pytest.mark.parametrize("kind", ["zero", "mean"])
def test_no_edit_improves_on_a_true_model_that_is_random(kind):
    def step(state, action, rng):
        return 0.5 * state + 0.1 * action + rng.normal(size=state.shape)

    rng, logs = np.random.default_rng(0), []
    for actions in rng.uniform(-1, 1, (200, 12, 1)):
        states = [rng.normal(size=2)]
        for action in actions:
            states.append(step(states[-1], action, rng))
        logs.append(wp.Episode(np.array(states), actions))
    bench = wp.Imagined(wp.Subject(wp.WorldModel(predict=step), episodes=logs))
    assert wp.ablate(bench, wp.Latent(), kind)["latent", kind].effect.low > 0


def test_an_eraser_leaves_features_alone_where_there_is_no_concept():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 4)) * [1e4, 1, 1, 1e-4]
    for constant in (np.zeros((300, 1)), np.full((300, 2), 0.1)):
        assert np.array_equal(wp.Eraser.fit(features, constant)(features), features)
    concept = np.column_stack([features[:, 0], features[:, 3], np.ones(300)])
    erased = wp.Eraser.fit(features, concept)(features)
    assert (erased.std(0) / features.std(0)).round(1).tolist() == [0, 1, 1, 0]
    found = wp.usage(cart(), {"gravity": lambda episode: np.full(len(episode) + 1, 9.81)}, LOGS, runs=0)
    assert not found.uses
    assert verdicts(found)["used"] is wp.Verdict.NOT_TESTED


def test_a_shift_that_random_directions_beat_is_not_established():
    subject = replace(steering(cart()), policy=lambda z: np.tanh(-0.6 * z[:, :1] - 3 * z[:, 1:]))
    bench = wp.Decisions(subject, wp.collect(steering(cart(Cart(noise=0.1))), 90), banks=1)
    faint, strong = (wp.ablate(bench, wp.Latent(units=unit), "zero") for unit in (0, 1))
    assert faint.cases[0].random_effect > faint.cases[0].effect.low > faint.margin
    assert (verdicts(faint)["necessity"], verdicts(strong)["necessity"]) == (wp.Verdict.INCONCLUSIVE, ESTABLISHED)
    assert verdicts(wp.dose_sweep(bench, wp.Latent(units=0)))["dose"] is wp.Verdict.INCONCLUSIVE
    assert verdicts(wp.ablate(bench, wp.Latent(), "zero"))["necessity"] is ESTABLISHED


@pytest.mark.parametrize(("low", "said"), [(-0.01, True), (0.01, False)])
def test_no_sign_is_said_only_of_an_interval_that_holds_zero(low, said):
    claim = wp.judged("c", None, wp.Estimate(0.02, low, 0.03, 10), 0.1, "", yes="", no="", question="it matters")
    assert ("No sign" in claim.needs) == said


def test_a_layer_that_runs_only_after_the_first_frame_can_be_probed():
    update, unused = torch.nn.Identity(), torch.nn.Identity()

    def observe(latent, action, seen):
        return seen if latent is None else update(seen)

    subject = cart(
        observe=observe, predict=lambda z, a: torch.as_tensor(cart_step(z.numpy(), a.numpy())), arrays="torch"
    )
    assert wp.probe(subject, ["speed"], LOGS, site=wp.Layer(update))["speed"].score().value > 0.9999
    with pytest.raises(wp.InputError, match="never called"):
        wp.probe(subject, ["speed"], LOGS, site=wp.Layer(unused))


def test_a_wide_site_is_probed_from_few_frames():
    rng = np.random.default_rng(0)
    mix, states = rng.normal(size=(2, 6000)), rng.normal(size=(16, 6, 2))
    episodes = [wp.Episode(state @ mix + rng.normal(size=(6, 6000)), states=state) for state in states]
    found = wp.probe(wp.Subject(wp.WorldModel(predict=lambda z, a: z), episodes=episodes), ["state[0]"])
    assert found["state[0]"].score().value > 0.9
