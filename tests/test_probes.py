from dataclasses import replace

import numpy as np
import pytest
import torch
from agents import cart, cart_step, established, verdicts
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from test_backends import Recurrent

import worldprobe as wp
from worldprobe.fitting import regression

DATA = wp.collect(cart(), 100)
RNG = np.random.default_rng(0)


def test_ridge_agrees_with_scikit_learn():
    x = RNG.normal(size=(20_000, 12)) * np.logspace(-2, 2, 12) + 50
    y = x @ RNG.normal(size=(12, 3)) + 100 * RNG.normal(size=(20_000, 3))
    groups = np.arange(20_000) // 100
    for penalty in (1e-3, 1e4):
        theirs = make_pipeline(StandardScaler(), Ridge(penalty)).fit(x[:12_000], y[:12_000]).predict(x[15_000:])
        ours = regression.Ridge([(x[:5000], y[:5000]), (x[5000:12_000], y[5000:12_000])]).fit(penalty)
        assert np.abs(ours(x[15_000:]) - theirs).max() < 1e-8
        result = wp.probe_arrays(
            x, y, groups, split=(range(120), range(120, 150), range(150, 200)), penalties=[penalty]
        )
        scores = [found.score().value for found in result.scores]
        assert scores == pytest.approx(r2_score(y[15_000:], theirs, multioutput="raw_values"), abs=1e-8)


def test_logistic_agrees_with_scikit_learn():
    x = RNG.normal(size=(400, 4))
    labels = (x[:, :3] + RNG.normal(size=(400, 3))).argmax(1)
    ours = regression.fit_logistic(x, np.eye(3)[labels], 2.0, tolerance=1e-9)
    assert pytest.approx(LogisticRegression(C=0.5, tol=1e-9).fit(x, labels).coef_, abs=1e-5) == ours.weights.T


def test_a_probe_reads_what_is_there_and_not_what_is_lost():
    result = wp.probe(
        cart(observe=lambda z, a, o: o[:, 1:]), {"speed": DATA.states[:, 1], "dice": RNG.normal(size=2100)}, DATA
    )
    assert result["speed"].score().value > 0.999
    assert result["speed"].p_value == 0.001
    assert set(result["speed"].losses) >= {
        "constant",
        "time",
        "raw history",
        "shuffled targets",
        "rotation",
        "random projection",
    }
    assert [c.verdict for c in result.claims if c.check == "decodable"] == [
        wp.Verdict.ESTABLISHED,
        wp.Verdict.RULED_OUT,
    ]
    assert "beyond-inputs" not in established(result)
    assert list(result.to_frame().target) == ["speed", "dice"]


def test_noise_that_only_names_the_episode_is_not_decodable():
    groups, rng = np.repeat(np.arange(60), 10), np.random.default_rng(1)
    found = [
        wp.probe_arrays(rng.normal(size=(60, 40))[groups], rng.normal(size=60)[groups], groups) for _ in range(300)
    ]
    assert np.mean([result.scores[0].p_value <= 0.05 for result in found]) < 0.08
    assert not any("decodable" in established(result) for result in found[:20])


def test_the_nonlinear_probe_reads_what_the_linear_one_cannot():
    x, groups = RNG.normal(size=(3000, 2)), np.arange(3000) // 30
    linear, network = (wp.probe_arrays(x, x.prod(1), groups, kind=kind).scores[0] for kind in ("linear", "network"))
    assert linear.score().value < 0.05 < 0.9 < network.score().value


def test_selectivity_tells_a_real_class_from_memorising():
    words, groups = RNG.integers(40, size=3000), np.arange(3000) // 30
    labels = words % 2 == 0
    lookup, feature = (
        wp.probe_arrays(x, labels, groups).scores[0]
        for x in (np.eye(40)[words], np.column_stack([labels, words]) * 1.0)
    )
    assert lookup.score().value == feature.score().value == 1
    assert lookup.lead("control task").value < 0.05 < 0.25 < feature.lead("control task").value


def test_imagined_latents_are_probed_at_each_horizon():
    forgetful = cart(predict=lambda z, a: cart_step(z, 0 * a))
    now, near, far = (s.score().value for s in wp.probe(forgetful, ["speed"], DATA, horizons=[0, 1, 8]).scores)
    assert now > near > far
    assert wp.probe(cart(), ["speed"], DATA, horizons=[8])["speed"].score().value > 0.999


def test_a_layer_of_a_recurrent_model():
    network, other = Recurrent(), Recurrent()
    torch.nn.init.zeros_(other.cell.weight_ih)
    result = wp.probe(
        network.subject(), ["position"], DATA, site=wp.Layer("cell"), horizons=[0, 2], untrained=other.subject().model
    )
    assert all(s.score().value > 0.7 > s.score("untrained encoder").value for s in result.scores)


def test_sufficiency():
    assert not established(wp.sufficiency(cart(observe=lambda z, a, o: np.tanh(o / 20)), DATA))
    blind = wp.sufficiency(cart(observe=lambda z, a, o: o[:, 1:]), DATA)
    assert blind.lost[0].channel in ("position", "reward")
    assert "lost position" in blind.claims[0].summary


def test_diagnose_probes_where_the_state_is_known():
    assert "Probes" in [section.title for section in wp.diagnose(wp.Subject(cart().model, episodes=DATA)).sections]
    stateless = [replace(episode, states=None) for episode in DATA]
    report = wp.diagnose(wp.Subject(cart().model, episodes=stateless))
    assert verdicts(report)["decodable"] is wp.Verdict.NOT_TESTED
