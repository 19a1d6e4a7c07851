"""The share of a diagnosis that the search for edits takes."""

import time
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

import worldprobe as wp
from worldprobe.diagnosis import investigation
from worldprobe.repairs.adapter import fit_adapter


def lstm_agent(width=256, channels=24, motors=4):
    """An LSTM with random weights on a linear system. Nothing fits it, so the search never stops early."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    mixing, drive = 0.9 * np.linalg.qr(rng.normal(size=(channels, channels)))[0], rng.normal(size=(motors, channels))

    class World:
        action_space, max_steps = gym.spaces.Box(-1.0, 1.0, (motors,)), 30

        def reset(self, noise):
            return noise.normal(channels)

        def observe(self, state, noise):
            return state

        def step(self, state, action, noise):
            state = state @ mixing + 0.3 * action @ drive
            return state, -(state**2).mean(1), np.zeros(len(state), bool)

    cell, decoder = torch.nn.LSTMCell(channels + motors, width), torch.nn.Linear(width, channels)

    def observe(latent, action, seen):
        return cell(torch.cat([seen, torch.zeros(len(seen), motors) if action is None else action], 1), latent)

    model = wp.WorldModel(
        observe=observe,
        predict=lambda latent, action: cell(torch.cat([decoder(latent[0]), action], 1), latent),
        reward=lambda latent, action, following: -(decoder(following[0]) ** 2).mean(1),
        decode=lambda latent: decoder(latent[0]),
        arrays="torch",
    )
    return wp.Subject(model, planner=wp.CEM(5, 16, iterations=2), env=World())


def share_of_search(subject):
    """The seconds in the search, and in the whole diagnosis."""
    spent, search = [], investigation.edits_of

    def timed(*arguments):
        start = time.process_time()
        found = search(*arguments)
        spent.append(time.process_time() - start)
        return found

    with mock.patch.object(investigation, "edits_of", timed):
        start = time.process_time()
        wp.diagnose(subject, workers=1)
    return sum(spent), time.process_time() - start


def adapter_by_gradients(subject):
    """The seconds to fit an adapter by the model's own gradients, and by nudging each channel."""
    case, times = wp.Case.of(subject, wp.collect(subject, 40), 0.05, wp.Streams()), []
    for has_gradients in (None, False):
        case.halves.train.has_gradients = has_gradients
        start = time.process_time()
        fit_adapter(case, subject.model)
        times.append(time.process_time() - start)
    return times
