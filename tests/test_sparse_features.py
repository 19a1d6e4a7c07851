import base64
import io

import numpy as np
import pytest
import torch
from agents import established, verdicts
from PIL import Image
from scipy import signal
from test_steering import LOGS, SUBJECT, VELOCITY

import worldprobe as wp


def planted(seed, count=64, width=32, active=3, rows=20_000):
    """Unit directions, the amounts of them in each row, and the noisy mixtures."""
    rng = np.random.default_rng(seed)
    directions = rng.normal(size=(count, width))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    amounts = (rng.random((rows, count)).argsort(1) < active) * rng.uniform(0.5, 2, (rows, count))
    return directions, amounts, amounts @ directions + rng.normal(0, 0.02, (rows, width)) + 3


def recovered(found, directions):
    return np.mean((directions @ found.directions.T).max(1) > 0.9)


def test_planted_features_are_recovered():
    directions, _, values = planted(0)
    found = wp.sparse_features(values, k=3)
    assert recovered(found, directions) >= 0.9
    assert found.variance_explained.value > 0.9
    assert "sparse" in established(found)
    assert (np.count_nonzero(found.encode(values[:100]), axis=1) <= 3).all()


def test_gaussian_noise_has_no_sparse_structure():
    rng = np.random.default_rng(0)
    found = wp.sparse_features(rng.normal(size=(5000, 16)) @ rng.normal(size=(16, 16)), k=3, steps=400)
    assert not established(found)
    assert verdicts(found)["sparse"] is wp.Verdict.RULED_OUT


def test_a_feature_is_a_site():
    directions, amounts, values = planted(1, count=12, width=16, active=2, rows=4000)
    readout = torch.tensor(np.linalg.pinv(directions)[:, :1])  # the amount of the first
    bench = wp.Forward(lambda x: (x - 3) @ readout, torch.tensor(values))
    found = wp.sparse_features(bench, features=12, k=2, steps=1000)
    used, unused = (directions[:2] @ found.directions.T).argmax(1)
    ablation = wp.ablate(bench, {"used": found.site(used), "unused": found.site(unused)}, joint=[])
    assert ablation["used", "zero"].effect.value == pytest.approx(-amounts[:, 0].mean(), rel=0.15)
    assert abs(ablation["unused", "zero"].effect.value) < 0.01
    assert ablation["used", "mean"].reading.metric.std() < 0.2 * amounts[:, 0].std()
    assert wp.steer(bench, found.site(used)).effects("metric")[-1].low > 0
    assert wp.patch(bench, found.site(used), bench.inputs.flip(0)).matrix().item() == pytest.approx(1, abs=0.15)


def test_splicing_into_an_agent():
    found = wp.sparse_features(SUBJECT, episodes=LOGS, features=12, k=2, steps=500)
    assert [splice.bench.unit for splice in found.splices] == ["prediction error", "return"]
    assert all(splice.survives("sparse features").value > 0.8 for splice in found.splices)
    (feature, *_) = found.following(VELOCITY)
    assert VELOCITY in [one.variable for one in found.follows(feature)]
    assert len(found.to_frame()) == np.sum(~found.dead)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (np.zeros((500, 4)), {}, "is the same"),
        (np.eye(4), {}, "at least 64 rows"),
        (np.arange(5), {}, r"\[N, D\]"),
        (np.eye(200), {"features": 4, "k": 8}, "from k"),
        (SUBJECT, {"site": wp.Latent(units=0)}, "whole latent"),
    ],
)
def test_bad_input(given, options, message):
    with pytest.raises(wp.InputError, match=message):
        wp.sparse_features(given, **options)


def test_no_feature_follows_a_number_that_is_drawn_once_for_each_episode():
    rng = np.random.default_rng(0)
    logs = [
        wp.Episode(rng.normal(size=6) + 0.02 * rng.normal(size=(41, 6)).cumsum(0), np.zeros((40, 1))) for _ in range(30)
    ]
    subject = wp.Subject(wp.WorldModel(predict=lambda z, a: z), episodes=logs)
    found = wp.sparse_features(subject, watch={"luck": np.repeat(rng.normal(size=30), 41)}, steps=300)
    assert not found.following("luck")


def test_a_slow_gaussian_trajectory_has_no_sparse_structure():
    values = signal.lfilter([1], [1, -0.99], np.random.default_rng(0).normal(size=(6000, 8)), axis=0)
    assert not established(wp.sparse_features(values, steps=400))
    assert not established(wp.sparse_features(wp.Forward(lambda x: x[:, 0], values), steps=400)) - {"splice"}


def test_the_pca_beside_it_explains_what_its_eigenvalues_say():
    values = np.random.default_rng(0).normal(size=(5000, 4)) * [3, 2, 1, 1]
    rows = {row[0]: row[1] for row in wp.sparse_features(values, k=2, steps=50).section().tables[0].rows}
    assert rows["PCA"].value == pytest.approx(13 / 15, abs=0.02)


def test_the_page_shows_the_frames_in_which_a_feature_is_strongest():
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(30, 21, 1, 1, 3), dtype=np.uint8) * np.ones((16, 16, 1), np.uint8)
    model = wp.WorldModel(observe=lambda z, a, seen: seen.mean((1, 2)) / 255, predict=lambda z, a: z)
    subject = wp.Subject(model, episodes=[wp.Episode(run, np.zeros((20, 1))) for run in frames])
    found = wp.sparse_features(subject, features=4, steps=200)
    (strip,) = found.section().filmstrips
    label, pictures = strip.rows[0]
    colours = [Image.open(io.BytesIO(base64.b64decode(one))).convert("RGB").getpixel((0, 0)) for one in pictures]
    feature = int(label.removeprefix("feature "))
    shown = found.encode(np.array(colours) / 255)[:, feature]
    assert shown[0] == pytest.approx(found.amounts[:, feature].max(), rel=1e-4)
    assert (np.diff(shown) <= 0).all()


@pytest.mark.parametrize("shape", [(3000, 1, 16), (600, 5, 16)], ids=["one", "interleaved"])
def test_random_walks_have_no_sparse_structure(shape):
    values = np.random.default_rng(0).normal(size=shape).cumsum(0).reshape(-1, 16)
    assert not established(wp.sparse_features(values, features=64, k=3, steps=300))


def test_features_that_change_slowly_are_still_established():
    values = np.repeat(planted(2, count=24, width=16, active=2, rows=400)[2], 15, axis=0)
    assert "sparse" in established(wp.sparse_features(values, features=48, k=2, steps=300))


@pytest.mark.parametrize("is_rotated", [False, True])
def test_a_high_variance_direction_does_not_hide_the_features(is_rotated):
    rng, (_, amounts, values) = np.random.default_rng(0), planted(3, count=24, width=16, active=2, rows=3000)
    values = np.hstack([values, 1e3 * rng.normal(size=(3000, 1))])
    values = values @ np.linalg.qr(rng.normal(size=(17, 17)))[0] if is_rotated else values
    result = wp.sparse_features(values, features=48, k=3, steps=500)
    assert "sparse" in established(result)
    assert result.variance_explained.value > 0.9
    correlations = np.corrcoef(amounts.T, result.encode(values)[:, ~result.dead].T)[:24, 24:]
    assert np.mean(correlations.max(1) > 0.8) >= 0.9
