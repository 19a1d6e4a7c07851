"""Re-created bugs, and a really trained agent."""

import time
from functools import partial

import numpy as np
import pytest
from agents import SHARED, established, needs_shared

import worldprobe as wp
from worldprobe.zoo.outsiders import rewired, sensing
from worldprobe.zoo.planting import without_names

CASES = SHARED / "cases/agents"
pytestmark = needs_shared("cases/agents")
CAUSES = {
    "belief_uses_other_action": ("perception", "ignores the action that was executed"),
    "image_upside_down": ("perception", "upside down"),
    "last_flag_in_td_targets": ("objective", "too low away from the ending"),
    "no_acceleration_limit": ("dynamics", "rate limit"),
    "overlapping_shift": ("data", "one step stale"),
    "reward_not_decoded": ("objective", "symlog"),
    "second_action_sent": ("planner", "sends action 2"),
    "temperature_too_high": ("planner", "temperature is too high"),
    "unclamped_candidates": ("planner", "beyond the bounds"),
    "weak_planner": ("planner", "sends 0.2 times"),
}
NEED_RETRAINING_OR_NEW_CODE = ("belief_uses_other_action", "last_flag_in_td_targets", "overlapping_shift")


@pytest.mark.heavy
@pytest.mark.parametrize("name", CAUSES)
def test_the_cause_is_named_and_mended_and_the_healthy_twin_is_clean(name):
    faulty, healthy = (wp.load_subject(f"{CASES / name}.py:{which}") for which in ("subject", "healthy"))
    report, (part, words) = wp.diagnose(faulty, workers=1), CAUSES[name]
    (finding,) = report.findings
    assert (finding.component, finding.basis) == (part, "cause")
    assert words in finding.summary
    assert not wp.diagnose(healthy, workers=1).findings
    if name not in NEED_RETRAINING_OR_NEW_CODE:
        names = {"wp": wp, "subject": faulty}
        exec(report.repair_code, names)
        before, after, best = (
            wp.run_episodes(s, 200, seed=9).returns.mean() for s in (faulty, names["subject"], healthy)
        )
        assert after - before > 0.9 * (best - before)


def legs_swapped(subject):
    return rewired(subject, "predict", lambda predict, z, a: predict(z, a[:, [3, 4, 5, 0, 1, 2]]))


def leg_speeds_reversed(subject):
    return sensing(subject, lambda seen: np.where(np.isin(range(17), (11, 12, 13)), -seen, seen))


def upside_down(subject):
    return sensing(subject, lambda seen: seen[:, ::-1])


def forgetful(subject):
    return rewired(subject, "observe", lambda observe, z, a, seen: observe(None, None, seen))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("agent", "plant", "part", "words"),
    [
        ("cheetah", legs_swapped, "dynamics", "in the wrong order"),
        (
            "cheetah",
            leg_speeds_reversed,
            "perception",
            "[11], observation[12] and observation[13] with the wrong sign",
        ),
        ("pendulum_pixels", upside_down, "perception", "upside down"),
        ("pendulum_pixels", forgetful, "perception", "carries no memory"),
    ],
)
def test_the_cause_is_named_in_a_trained_agent(agent, plant, part, words):
    (finding,) = wp.diagnose(plant(wp.load_subject(f"{SHARED}/agents/subjects.py:{agent}")), workers=1).findings
    assert (finding.component, finding.basis) == (part, "cause")
    assert words in without_names(finding.summary)


@pytest.mark.heavy
def test_one_wrong_sign_in_muzero_is_one_finding():
    (finding,) = wp.diagnose(CASES / "muzero_wrong_sign.py", workers=1).findings
    assert (finding.component, finding.basis) == ("perception", "cause")
    assert "wrong sign" in finding.summary


def test_a_video_model_that_draws_only_the_background_is_not_cleared():
    assert wp.diagnose(CASES / "video_ball.py").pipeline["dynamics"] is not wp.Verdict.RULED_OUT


def cheetah_run(plant=None, first=None):
    """The cheetah's eight checkpoints, as functions. `plant` changes the networks from step `first` on."""
    wp.load_subject(f"{SHARED}/agents/subjects.py:cheetah")  # this makes its neighbours importable
    import subjects

    def load(step):
        network = subjects.trained(f"cheetah_run/{step}" if step < 8 else "cheetah")
        if plant and step >= first:
            plant(network)
        return subjects.value_agent(network, subjects.task("HalfCheetah-v5", 100))

    return {f"step {step}": partial(load, step) for step in range(1, 9)}


def shuffled(layer):
    layer.weight.copy_(layer.weight.roll(1, 1))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("plant", "first", "part"),
    [
        (None, None, None),
        (lambda network: shuffled(network.dynamics[0]), 3, "dynamics"),
        (lambda network: shuffled(network.encoder[0]), 7, "perception"),
        (lambda network: [shuffled(head[-1]) for head in (network.rewards, *network.critics)], 5, "objective"),
    ],
)
def test_the_timeline_of_the_cheetah(plant, first, part):
    for episodes in (30, 0):
        found = wp.timeline(cheetah_run(plant, first), episodes)
        assert (found.first_bad, found.part) == (first and f"step {first}", part)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "velocity", "path"), [("cheetah", "observation[8]", None), ("pendulum_pixels", "state[1]", "deter")]
)
def test_mechanisms_of_a_trained_agent(name, velocity, path):
    subject, site = wp.load_subject(f"{SHARED}/agents/subjects.py:{name}"), wp.Latent(path)
    episodes = wp.collect(subject, 100)
    direction = wp.probe(subject, [velocity], episodes, site=site).site(velocity, pattern=True)
    bench = wp.Decisions(subject, episodes) if subject.policy else wp.Imagined(subject, episodes, at=0)
    works = {
        "intended": lambda: wp.steer(subject, direction, episodes),
        "subspace": lambda: wp.find_subspace(bench, site, rank=4),
        "patch": lambda: wp.attribute(bench, wp.Latent(path, each=8)),
        "sparse": lambda: wp.sparse_features(subject, site, episodes),
    }
    for check, work in works.items():
        start = time.perf_counter()
        assert check in established(work())
        print(f"{name}, {check}: {time.perf_counter() - start:.1f} s")
