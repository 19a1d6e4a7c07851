"""torch's generators are seeded and restored on every device. Accelerators other than CUDA are mocked."""

from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
import torch

import worldprobe as wp

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def make_device_module(name):
    """Return a `torch.<name>` module whose generators are on the CPU. MPS has one device and no lazy initialisation."""
    module = ModuleType(name)
    module.generators = [torch.Generator().manual_seed(index) for index in range(1 if name == "mps" else 2)]
    module.is_available, module.device_count = lambda: True, lambda: len(module.generators)
    module.get_rng_state = lambda index: module.generators[index].get_state()
    module.set_rng_state = lambda state, index: module.generators[index].set_state(state)
    module.manual_seed = module.generators[0].manual_seed
    if name != "mps":
        module.is_initialized = lambda: True
        module.manual_seed_all = lambda seed: [generator.manual_seed(seed) for generator in module.generators]
    return module


class NoiseEnv(gym.Env):
    action_space = observation_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, draw):
        self.draw = draw

    def reset(self, *, seed=None, options=None):
        return self.draw(), {}

    def step(self, action):
        return self.draw(), 0.0, False, False, {}


class NoiseSimulator:
    action_space, max_steps = NoiseEnv.action_space, 3

    def __init__(self, draw):
        self.draw = draw

    def reset(self, noise):
        return np.array([[float(self.draw())] for _ in range(len(noise))])

    def observe(self, state, noise):
        return state

    def step(self, state, action, noise):
        return self.reset(noise), np.zeros(len(state)), np.zeros(len(state), bool)


def make_subject(user, draw):
    """Return a subject in which `user`, one of "env", "simulator" and "model", calls `draw`."""
    model = wp.WorldModel(predict=lambda latent, action: latent)
    if user == "simulator":
        return wp.Subject(model, policy=np.zeros_like, env=NoiseSimulator(draw))
    if user == "env":
        return wp.Subject(model, policy=np.zeros_like, env=lambda: NoiseEnv(draw), max_steps=3)
    return wp.Subject(model, policy=lambda latent: latent + float(draw()), env=NoiseSimulator(float))


def assert_seeded_and_restored(subject, draw, get_state):
    digests = []
    for seed in (0, 0, 1):
        draw()
        state = get_state()
        digests.append(wp.run_episodes(subject, 2, seed=seed, record=True).episodes.digest())
        assert get_state().equal(state)
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("user", ["env", "simulator", "model"])
@pytest.mark.parametrize("name", ["mps", "xpu", "mtia", "privateuseone"])
def test_mocked_accelerators(monkeypatch, name, user):
    monkeypatch.setitem(vars(torch), name, make_device_module(name))

    def draw():  # by way of `torch`, so that the search for the subject's own generators does not find it
        return torch.rand(1, generator=getattr(torch, name).generators[-1])

    assert_seeded_and_restored(make_subject(user, draw), draw, getattr(torch, name).generators[-1].get_state)


@pytest.mark.parametrize("user", ["env", "simulator", "model"])
@pytest.mark.parametrize("device", DEVICES)
def test_real_devices(device, user):
    def draw():
        return torch.rand(1, device=device)

    get_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    assert_seeded_and_restored(make_subject(user, draw), draw, get_state)


def test_a_device_that_the_env_factory_initialises_is_restored(monkeypatch):
    monkeypatch.setitem(vars(torch), "xpu", module := make_device_module("xpu"))
    module.is_initialized, state = lambda: False, module.get_rng_state(0)

    def make_env():
        torch.xpu.is_initialized = lambda: True
        return NoiseEnv(lambda: torch.rand(1, generator=torch.xpu.generators[0]))

    subject = wp.Subject(wp.WorldModel(predict=np.add), policy=np.zeros_like, env=make_env, max_steps=2)
    wp.run_episodes(subject, 1)
    assert module.get_rng_state(0).equal(state)


class NoiseModule(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.generator = torch.Generator(device)

    def forward(self):
        return torch.rand(1, generator=self.generator, device=self.generator.device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_generator_that_instances_share_is_seeded_and_restored(device):
    module = NoiseModule(device)
    assert_seeded_and_restored(make_subject("env", module), module, module.generator.get_state)


@pytest.mark.parametrize("device", DEVICES)
def test_a_generator_in_an_environments_own_module_follows_the_episodes_seed(device):
    model = wp.WorldModel(predict=np.add)
    subject = wp.Subject(model, policy=np.zeros_like, env=lambda: NoiseEnv(NoiseModule(device)), max_steps=2)
    first, second = (wp.run_episodes(subject, 3, record=True).episodes.observations for _ in range(2))
    assert (first == second).all() and len(np.unique(first)) == 9
