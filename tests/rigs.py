"""Simulated rigs with known parameters, and noisy logs of them."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

import worldprobe as wp

DT = 0.05
TRUE = {"mass": 1.0, "length": 0.8, "damping": 0.15}


def swing(state, torque, parameters):
    """A pendulum. It has dry friction, and a motor's gain, only if those are given."""
    p, (angle, speed) = parameters, state.T
    push = p.get("gain", 1) * torque[:, 0] - p["damping"] * speed - p.get("friction", 0) * np.sign(speed)
    speed = speed + DT * (push / (p["mass"] * p["length"] ** 2) - p.get("gravity", 9.81) / p["length"] * np.sin(angle))
    return np.stack([angle + DT * speed, speed], 1)


def logged(
    seed=0,
    runs=10,
    steps=100,
    noise=(0.005, 0.05),
    gusts=0.0,
    feedback=0.0,
    reach=2.0,
    late=0,
    torque_noise=0.0,
    torque_autocorrelation=0.7,
    excitation=0.5,
    **changes,
):
    """`changes` are to the true parameters: one number, or one for each run. `torque_noise` is only in the log."""
    rng = np.random.default_rng(seed)
    state, torque = rng.uniform(-0.5, 0.5, (runs, 2)) * reach, np.zeros((runs, 1))
    seen, sent = [state + noise * rng.normal(size=state.shape)], []
    for step in range(steps):
        torque = torque_autocorrelation * torque + excitation * reach * rng.normal(size=torque.shape)
        sent.append(torque - feedback * (seen[-1] @ [[2.0], [1.0]]))
        state = swing(state, sent[max(step - late, 0)], TRUE | changes)
        state[:, 1] += gusts * rng.normal(size=runs)
        seen.append(state + noise * rng.normal(size=state.shape))
    measured = np.stack(sent, 1) + torque_noise * rng.normal(size=(runs, steps, 1))
    episodes = [wp.Episode(o, a) for o, a in zip(np.stack(seen, 1), measured, strict=True)]
    return wp.Episodes(episodes, ("angle", "speed"), ("torque",))


def rig(logs, predict=swing, **declared):
    return wp.Subject(wp.WorldModel(predict=predict, parameters=TRUE | declared), episodes=logs)


def arm(lags=(4, 0, 7), time_constants=(3.0, 2.0, 0.0), noise=0.002, smoothing=8, seed=0, runs=6, steps=300):
    """Servos at 30 rows a second, whose targets are smooth, as a person's hand makes them."""
    rng, episodes = np.random.default_rng(seed), []
    kept = np.exp(-1 / np.maximum(time_constants, 1e-9))
    for _ in range(runs):
        targets = gaussian_filter1d(rng.normal(size=(steps, len(lags))), smoothing, axis=0) * np.sqrt(smoothing)
        joints = [np.zeros(len(lags))]
        for step in range(steps):
            arrived = targets[np.maximum(step - np.array(lags), 0), np.arange(len(lags))]
            joints.append(kept * joints[-1] + (1 - kept) * arrived)
        seen = np.array(joints) + noise * rng.normal(size=(steps + 1, len(lags)))
        episodes.append(wp.Episode(seen, targets, times=np.arange(steps + 1) / 30))
    return wp.Episodes(episodes, *(tuple(f"{stem}{i}" for i in range(len(lags))) for stem in ("joint", "target")))
