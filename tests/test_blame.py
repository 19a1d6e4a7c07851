from dataclasses import replace

import numpy as np
import pytest
from agents import Cart, cart, cart_reward, cart_step, established, pendulum, pendulum_step, steering, verdicts

import worldprobe as wp
from worldprobe.zoo.habitats import ParkedPuck
from worldprobe.zoo.wrappers import Unbounded


def bent(state, action):
    """Wrong in a way that no wiring explains, and only where the position is above 0.3."""
    return cart_step(state, np.where(state[:, :1] > 0.3, -action, action))


def unclipped(state, torque):
    return pendulum_step(state + 0.15 * torque * [0, 0, 1], 0 * torque)


def blamed(subject):
    report = wp.diagnose(subject, episodes=40, workers=1)
    return [finding.component for finding in report.findings], report


@pytest.mark.parametrize(
    ("subject", "components", "words"),
    [
        (cart(Cart(noise=0.02)), [], ""),
        (cart(predict=lambda z, a: cart_step(z, 1.5 * a)), [], ""),
        (cart(predict=bent), ["dynamics"], "position > 0."),
        (cart(observe=lambda z, a, o: o * [1, 0]), ["perception"], "lost speed"),
        (cart(reward=lambda z, a, n: -((n[:, 0] - 3) ** 2)), ["objective"], "reward"),
        (cart(planner=wp.RandomShooting(8, 2)), ["planner"], "chooses badly"),
        (replace(pendulum(60), planner=wp.CEM(3, 32)), ["planner"], "model"),
        (
            replace(pendulum(60, predict=unclipped), planner=Unbounded(wp.CEM(15, 32), 8)),
            ["planner"],
            "beyond the bounds",
        ),
        (
            cart(observe=lambda z, a, o: o * [1, -1], decode=lambda z: z, reward=lambda z, a, n: -cart_reward(z, a, n)),
            ["objective", "perception"],
            "sign",
        ),
    ],
)
def test_blame(subject, components, words):
    found, report = blamed(subject)
    assert sorted(found) == components
    assert words in " ".join(f"{finding.summary} {' '.join(finding.evidence)}" for finding in report.findings)


def test_the_printed_lines_recover_the_return():
    broken = cart(predict=lambda z, a: cart_step(z, -a / 3))
    _, report = blamed(broken)
    names = {"wp": wp, "subject": broken}
    exec(report.repair_code, names)
    assert wp.run_episodes(names["subject"], 30).returns.mean() == pytest.approx(
        wp.run_episodes(cart(), 30).returns.mean(), rel=0.05
    )
    assert "fresh paired episodes" in report.findings[0].evidence[0]
    # In a linear system, mirroring and shrinking the observations fits as well.
    assert [finding.basis for finding in report.findings] == ["workaround"]
    assert "also allows" in report.findings[0].summary
    assert report.findings[0].symptoms


def test_without_a_simulator_a_repair_is_a_prediction_gain_only():
    _, report = blamed(wp.Subject(wp.WorldModel(predict=lambda z, a: cart_step(z, a / 5)), episodes=wp.collect(cart())))
    (finding,) = report.findings
    assert "5.0 times too small" in finding.summary
    assert finding.basis == "workaround"
    assert "prediction gain only" in finding.repair.description


def test_two_repairs_that_fit_alike_are_unseparated():
    speeds = [wp.Episode(episode.observations[:, 1:], episode.actions) for episode in wp.collect(cart())]
    model = wp.WorldModel(observe=lambda z, a, o: o, predict=lambda z, a: z + 0.06 * a)
    components, report = blamed(wp.Subject(model, episodes=speeds))
    assert components[0] == "unseparated"
    assert "separate" in " ".join(report.findings[0].evidence)


def test_narrow_training_data_is_the_root_of_a_model_that_fails_outside_it():
    logs = [episode for episode in wp.collect(cart(), 900) if episode.observations[:, 0].max() < 0.3]
    assert blamed(replace(cart(predict=bent), episodes=logs))[0] == ["data"]
    assert not wp.failures(replace(cart(predict=bent), episodes=wp.collect(cart(), 200))).data_is_narrow


def test_the_audit_places_the_loss_on_its_rung():
    assert set(verdicts(wp.audit(cart(Cart(noise=0.05)))).values()) == {wp.Verdict.RULED_OUT}
    assert established(wp.audit(cart(predict=lambda z, a: cart_step(z, -a)))) == {"audit-prediction"}
    assert established(wp.audit(cart(reward=lambda z, a, n: n[:, 0]))) == {"audit-objective"}
    assert wp.audit(cart())["0 to 1"].agreement == pytest.approx(1)
    assert wp.audit(cart(planner=wp.CEM(1, 32)))["2 to 3"].regret.value > 3 * wp.audit(cart())["2 to 3"].regret.value


def test_latent_distance_against_true_progress():
    class Goal(Cart):
        def progress(self, state):
            return -np.abs(state[:, 0])

    good, bad = (cart(Goal(), reward=None, distance=lambda z, c=c: np.abs(z[:, c])) for c in (0, 1))
    assert (established(wp.audit(good)), established(wp.audit(bad))) == (set(), {"goal-distance"})


def test_the_sweep_sees_exploitation():
    lure = cart(
        planner=wp.RandomShooting(8, 160),
        reward=lambda z, a, n: cart_reward(z, a, n) + 50 * (np.abs(a[:, 0] - 0.9) < 0.001),
    )
    assert established(wp.sweep_planner(lure, 100, margin=0.2)) >= {"exploitation"}
    assert not established(wp.sweep_planner(cart(), 40))


def test_imagined_against_real_return():
    assert not established(wp.imagined_return(steering(cart())))
    assert established(wp.imagined_return(steering(cart(reward=lambda z, a, n: cart_reward(z, a, n) + 1)))) == {
        "imagined-return"
    }


def test_starts_already_solved():
    def subject(parked):
        return wp.Subject(wp.WorldModel(predict=lambda z, a: z), policy=lambda z: -np.tanh(z), env=ParkedPuck(parked))

    assert "starts-solved" in established(wp.floors(subject(0.5)))
    assert "starts-solved" not in established(wp.floors(subject(0.0)))
    # Too small a share to establish in the first episodes of a diagnosis.
    assert "starts-solved" in [finding.check for finding in wp.diagnose(subject(0.4)).findings]


def test_a_quick_run_says_what_it_gave_up():
    report = wp.diagnose(cart(), effort="quick")
    assert "A quick run" in str(report)
    assert report.manifest["settings"]["effort"] == "quick"


def test_an_agent_that_never_succeeds_is_at_the_floor():
    class Hopeless(Cart):
        def success(self, state):
            return state[:, 0] > 1e9

    assert "floor" in established(wp.floors(cart(Hopeless())))


def test_episodes_that_end_at_once_and_a_reward_that_is_always_zero():
    assert wp.diagnose(cart(Cart(wall=0.2), predict=lambda z, a: cart_step(z, -a)), effort="quick").valid
    logs = [replace(episode, rewards=0 * episode.rewards) for episode in wp.collect(cart())]
    assert blamed(wp.Subject(cart(reward=lambda z, a, n: 0 * z[:, 0]).model, episodes=logs))[0] == []
