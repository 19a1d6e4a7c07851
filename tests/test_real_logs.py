import numpy as np
import pytest
from agents import ROOT, SHARED, needs_shared, pendulum_reward, pendulum_step
from scipy import optimize

import worldprobe as wp

# One-step velocity RMSE of the authors' model and of "nothing changes", from an independent computation.
DFKI = {
    "ddp": (0.599, 0.337),
    "direct_collocation": (0.494, 0.866),
    "energy_shaping": (0.957, 1.007),
    "energy_shaping_1kg": (0.871, 0.948),
    "ilqr": (0.479, 0.569),
    "pd_swingup_failure": (0.470, 0.209),
    "pd_sysid": (2.437, 2.587),
    "sac": (0.431, 0.470),
}


@needs_shared("data/dfki_pendulum")
def test_the_dfki_pendulum(monkeypatch):
    monkeypatch.setenv("DFKI_LOGS", str(SHARED / "data/dfki_pendulum"))
    file = ROOT / "examples/dfki_pendulum.py"
    assert len(file.read_text().splitlines()) < 25
    errors = wp.rollouts(wp.load_subject(file), horizon=1)
    for index, name in enumerate(errors.episode_names):
        measured = [errors.error(method, episode=index)[0, 1] for method in ("recursive", "nothing changes")]
        assert measured == pytest.approx(DFKI[name], abs=6e-4)
    report = wp.diagnose(file)
    assert "the model is better with inertia = 0.2" in report.findings[0].summary
    assert "too strong a response to torque" in str(report)
    assert "2 of 8 runs: ddp and pd_swingup_failure" in str(report)
    assert report.findings[0].component == "dynamics"
    assert "resampled" in str(report)
    # A smaller torque predicts a third better, as it would if the torque sensor were merely noisy.
    subject = wp.load_subject(file)
    fixed = subject.with_parts(**subject.model.lend("predict"), parameters={})
    searches = [wp.find_repairs(fixed, seed=seed) for seed in range(2)]
    assert not any(found.fixes for found in searches)
    assert any("may only hide" in claim.needs for found in searches for claim in found.doubts)


@needs_shared("data/imitation_rollouts")
def test_the_true_pendulum_is_clean_on_expert_rollouts():
    logs = wp.read_episodes(SHARED / "data/imitation_rollouts/pendulum_expert.npz")
    assert list(logs.lengths) == [200] * 56
    for episodes in (logs[:5], logs):
        report = wp.diagnose(
            wp.Subject(wp.WorldModel(predict=pendulum_step, reward=pendulum_reward), episodes=episodes)
        )
        assert report.valid
        assert not report.findings


@pytest.mark.heavy
@needs_shared("data/dfki_pendulum")
def test_an_independent_fit_confirms_the_dfki_values(monkeypatch):
    """Both fits see every other run, and are scored on plain rollouts of the rest."""
    monkeypatch.setenv("DFKI_LOGS", str(SHARED / "data/dfki_pendulum"))
    subject = wp.load_subject(ROOT / "examples/dfki_pendulum.py")
    authors = subject.model.parameters

    def errors(values, runs):
        starts = [(run, start) for run in runs for start in range(0, len(run) - 10, 10)]
        real = np.stack([run.observations[start : start + 11] for run, start in starts], 1)
        torques = np.stack([run.actions[start : start + 10] for run, start in starts], 1)
        states = [real[0]]
        for torque in torques:
            states.append(subject.model.predict(states[-1], torque, dict(zip(authors, values, strict=True))))
        return ((np.array(states) - real) * [4, 1]).ravel()

    for train, held in ((subject.logs[::2], subject.logs[1::2]), (subject.logs[1::2], subject.logs[::2])):
        ours = [estimate.value for estimate in wp.fit_parameters(subject, train).estimates.values()]
        theirs = optimize.least_squares(errors, list(authors.values()), args=(train,), loss="soft_l1").x
        sizes = [np.abs(errors(values, held)).mean() for values in (authors.values(), ours, theirs)]
        print(np.round([ours, theirs], 3), np.round(sizes, 2))
        assert sizes[1] < 0.6 * sizes[0]
        assert sizes[1] < 1.25 * sizes[2]
