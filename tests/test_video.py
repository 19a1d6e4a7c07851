"""Imagined frames: their scores, and what they are blamed for."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scenes
from agents import cart, established, verdicts
from scenes import BOUNCING, BROKEN, CALM, GLOW, SOUND, blob, blurred, changed
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import worldprobe as wp
from worldprobe import Verdict

SHARED = Path(__file__).parents[2] / "shared"


def defects(result):
    return [claim for claim in result.claims if claim.verdict is Verdict.ESTABLISHED and claim.component]


def test_psnr_and_ssim_are_those_of_scikit_image():
    clip = scenes.GRAINY.clips(1, 1)[0]
    result = wp.video(wp.Subject(wp.WorldModel(predict=lambda z, a: 0.9 * z), episodes=[clip]))
    before, after = clip.observations.astype(float)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255, "channel_axis": -1}
    moving = np.abs(after - before).max(-1) > 10
    for method, frame in (("model", 0.9 * before), ("last frame repeated", before)):
        mean, by_pixel = structural_similarity(frame, after, full=True, **options)
        assert result.ssim(method)[0] == pytest.approx(mean, abs=1e-4)
        assert result.ssim(method, moving=True)[0] == pytest.approx(by_pixel[moving].mean(), abs=1e-4)
        assert result.psnr(method)[0] == pytest.approx(peak_signal_noise_ratio(after, frame, data_range=255), abs=1e-3)
        on_moving = peak_signal_noise_ratio(after[moving], frame[moving], data_range=255)
        assert result.psnr(method, moving=True)[0] == pytest.approx(on_moving, abs=1e-3)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_has_no_defect(name):
    assert defects(wp.video(SOUND[name]())) == []


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_model_is_told_what_goes_wrong(name):
    make, words = BROKEN[name]
    first = defects(wp.video(make()))[0]
    assert first.component == "dynamics"
    assert words in first.summary


def test_the_share_that_fades_has_its_closed_form():
    claim = defects(wp.video(CALM.subject(predict=changed(CALM, GLOW, 0.5)), horizon=2))[0]
    assert claim.estimate.value == pytest.approx(1 - 0.5**2, abs=0.02)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frames: np.moveaxis(frames, -1, -3) / 255,
        lambda frames: frames[..., 1] / 127.5 - 1,
        lambda frames: {"camera": frames / 255 - 0.5, "joints": frames[..., 0, 0, :2] / 255},
    ],
    ids=["channels first", "grey", "dict"],
)
def test_any_layout_and_range_of_pixels(convert):
    clips = CALM.clips()

    def observe(latent, action, seen):
        """It knows each frame by sight."""
        return np.array([known[frame.astype(np.float32).tobytes()] for frame in wp.nests.leaves(seen)[0]])

    known = {}
    for clip in clips:
        pictures = wp.nests.leaves(convert(clip.observations))[0].astype(np.float32)
        known |= dict(zip((x.tobytes() for x in pictures), CALM.observe(None, None, clip.observations), strict=True))
    model = wp.WorldModel(observe=observe, predict=changed(CALM, GLOW, 0.2), decode=lambda z: convert(CALM.draw(z)))
    episodes = [wp.Episode(convert(clip.observations), clip.actions) for clip in clips]
    assert [claim.check for claim in defects(wp.video(wp.Subject(model, episodes=episodes)))][:1] == ["objects-fade"]


def test_a_small_ball_among_large_bats():
    assert defects(wp.video(scenes.tennis())) == []
    for ball, words in (({"speed": 0}, "freeze"), ({"speed": 2}, "too far"), ({"shown": 0}, "vanish")):
        first = defects(wp.video(scenes.tennis(predict=partial(scenes.rally, **ball))))[0]
        assert first.summary.startswith(("Small moving objects", "Some of the moving objects"))
        assert words in first.summary
    (lost,) = defects(wp.video(scenes.tennis(decode=lambda z: scenes.court(z * [1, 1, 1, 1, 1, 1, 0]))))
    assert lost.check == "objects-undecoded"


def test_sharp_pixels_do_not_make_an_exact_latent_look_insufficient():
    assert "sufficiency" not in established(wp.sufficiency(scenes.tennis()))


def test_an_encoder_that_lags_is_no_fault_of_the_dynamics():
    def smoothing(before, action, frames):
        now = CALM.observe(before, action, frames)
        return now if before is None else 0.7 * before + 0.3 * now

    assert [claim.check for claim in defects(wp.video(CALM.subject(observe=smoothing)))][:1] == ["encoder-lags"]
    assert "encoder-lags" not in verdicts(wp.video(SOUND["blurry decoder"]()))


def test_a_panning_camera():
    texture = blurred(np.random.default_rng(0).uniform(0, 255, (1, 96, 96, 3)), 2.5)[0]
    texture = np.clip(128 + 6 * (texture - 128), 0, 255)

    def pan(frames, action, gain=1):
        return np.stack([np.roll(f, gain * int(a), 1) for f, a in zip(frames, action[:, 0], strict=True)])

    rng, episodes = np.random.default_rng(1), []
    for actions in rng.integers(-2, 3, (32, 12, 1)).astype(np.float32):
        row = rng.integers(64)
        frames = [np.roll(texture[row : row + 32, :32], int(shift), 1) for shift in np.cumsum([0, *actions[:, 0]])]
        episodes.append(wp.Episode(np.array(frames, np.float32), actions))
    sound = wp.Subject(wp.WorldModel(predict=pan), episodes=episodes)
    assert defects(wp.video(sound)) == []
    assert "freeze" in defects(wp.video(sound.with_parts(predict=lambda z, a: z)))[0].summary
    assert "wrong direction" in defects(wp.video(sound.with_parts(predict=lambda z, a: pan(z, a, -1))))[0].summary


def test_a_decoder_that_loses_the_ball_is_no_fault_of_the_dynamics():
    report = wp.diagnose(CALM.subject(decode=lambda z: CALM.draw(z * [1, 1, 1, 1, 0, 1, 1])))
    assert [finding.component for finding in report.findings] == ["perception"]
    assert "before anything is imagined" in report.findings[0].summary


def test_a_latent_of_one_frame_is_not_blamed_for_missing_the_speed():
    result = wp.video(BOUNCING.subject(observe=lambda z, a, frames: BOUNCING.observe(None, a, frames)))
    assert defects(result) == []
    assert "single-frame" in established(result)


def test_the_horizon_ends_where_the_model_stops_helping():
    def tiring(z, action):
        z = changed(CALM, scenes.HAZE, shift=1e-9)(z, action)
        z[:, GLOW] = z[:, scenes.HAZE] < 4.5e-9
        return z

    assert wp.video(CALM.subject(predict=tiring)).horizon == 4
    assert wp.video(CALM.subject(), horizon=12).horizon == 12


@pytest.mark.parametrize("name", ["blurry frames", "draws its luck", "no actions"])
def test_a_sound_model_gets_no_finding(name):
    report = wp.diagnose(SOUND[name]())
    assert report.valid
    assert list(report.findings) == []


@pytest.mark.parametrize("name", ["fades slowly", "trails"])
def test_a_broken_model_is_blamed_on_the_dynamics(name):
    make, words = BROKEN[name]
    (finding,) = wp.diagnose(make()).findings
    assert finding.component == "dynamics"
    assert words in finding.summary
    assert finding.exhibit.filmstrip


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")
@pytest.mark.parametrize(("name", "words"), [("subject", "fade"), ("blank", "vanish"), ("frozen", "stands still")])
def test_the_shared_video_cases(name, words):
    (finding,) = wp.diagnose(f"{SHARED}/cases/agents/video_ball.py:{name}").findings
    assert finding.component == "dynamics"
    assert words in finding.summary


def test_frames_and_your_own_metric_reach_vitals_and_compare():
    good = replace(
        CALM.subject(), episodes=CALM.clips(steps=6), metrics={"worst_pixel": lambda a, b: np.abs(a - b).max((1, 2, 3))}
    )
    bad = good.with_parts(predict=changed(CALM, GLOW, 0.2))
    before, after = wp.vitals(good), wp.vitals(bad)
    assert before["worldprobe/moving_pixel_error"] < 0.01 < 0.3 < after["worldprobe/moving_pixel_error"]
    assert before["worldprobe/metric/worst_pixel"] < 2 < 100 < after["worldprobe/metric/worst_pixel"]
    assert before["worldprobe/action_shuffle_ratio"] > 100
    comparison = wp.compare(good, bad)
    assert comparison.worse
    assert {"object_error", "moving_ssim", "metric/worst_pixel"} <= set(established(comparison))
    assert not wp.compare(good, good).worse
    assert "By worst_pixel, imagined frames are better" in str(wp.video(good))


def test_bad_requests():
    with pytest.raises(wp.InputError, match="No observation is a picture"):
        wp.video(cart())
    with pytest.raises(wp.InputError, match=r"wp\.view"):
        wp.video(CALM.subject(decode=None))
    with pytest.raises(wp.InputError, match="one number for each pair"):
        wp.video(replace(CALM.subject(), metrics={"fvd": lambda a, b: 1.0}))


def test_rollouts_gives_the_same_verdicts_on_pictures():
    assert verdicts(wp.rollouts(BROKEN["fades"][0](), most_starts=50))["objects-fade"] is Verdict.ESTABLISHED


def orbiting(turns):
    """A ball on a circle, in frames that start black and hold floats up to 255."""
    angles = np.random.default_rng(0).uniform(0, 7, (32, 1)) + np.cumsum(turns, 1)
    frames = np.array([250 * blob(16 + 10 * np.cos(angle), 16 + 10 * np.sin(angle), 2.0) for angle in angles])
    frames[:, :2] = 0
    return wp.Subject(wp.WorldModel(predict=lambda z, a: 0.999 * z), episodes=[wp.Episode(clip) for clip in frames])


def test_standing_still_never_passes_while_things_move():
    assert "freeze" in defects(wp.video(orbiting(np.full((32, 30), 0.5))))[0].summary
    unforeseeable = wp.video(orbiting(np.random.default_rng(1).normal(0, 0.1, (32, 30))))
    assert verdicts(unforeseeable)["motion"] is Verdict.INCONCLUSIVE


def test_blur_does_not_change_which_background_objects_are_held_against():
    """Two bars cover about as much as makes a scene an episode's own, and a blurred edge covers more."""

    def draw(levels):
        heights = np.clip(levels[:, scenes.COLUMNS // 16] - scenes.ROWS, 0, 1)
        return (0.1 + 0.8 * heights * (abs(scenes.COLUMNS % 16 - 8) < 5)).astype(np.float32)

    def step(levels, action):
        return np.clip(levels + 3 * action, 1, 28)

    rng, episodes = np.random.default_rng(0), []
    for actions in rng.uniform(-1, 1, (32, 16, 2)):
        path = [rng.uniform(1, 28, (1, 2))]
        for action in actions:
            path.append(step(path[-1], action[None]))
        episodes.append(wp.Episode(draw(np.vstack(path)), actions))
    model = wp.WorldModel(
        observe=lambda z, a, frames: (frames[:, :, [8, 24]] - 0.1).sum(1) / 0.8,
        predict=step,
        decode=lambda levels: blurred(draw(levels)[..., None], 1.2)[..., 0],
    )
    claims = {claim.check: claim for claim in wp.video(wp.Subject(model, episodes=episodes)).claims}
    assert claims["objects-undecoded"].estimate.value < 0.1
