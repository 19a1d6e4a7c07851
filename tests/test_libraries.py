"""Other people's agents take the actions here that they take in their own libraries."""

import copy
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import pytorch_mppi
import torch
from agents import ROOT, cart
from test_planners import Bowl

import worldprobe as wp
from worldprobe.engine.deciding import PlanScorer
from worldprobe.engine.runtime import running

PENDULUM = wp.load_subject(f"{ROOT / 'examples/mppi_controller.py'}:healthy").planner.controller


class Braking(pytorch_mppi.mppi.SpecificActionSampler):
    def sample_trajectories(self, state, info):
        return (-0.5 * state[2]).expand(10, 1)


def controller(kind=pytorch_mppi.MPPI, dynamics=PENDULUM.F, sigma=1.0, **settings):
    limit = torch.tensor(2.0 / settings.get("u_scale", 1))
    sigma = torch.as_tensor(sigma)
    return kind(dynamics, PENDULUM.running_cost, 3, sigma, num_samples=24, horizon=10, u_max=limit, **settings)


def described(own, **sizes):
    planner = wp.PytorchMPPI(own, **sizes)
    return wp.Subject(planner.model(), planner=planner, env="Pendulum-v1", max_steps=6)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"u_scale": 4},
        {"u_per_command": 3},
        {"rollout_samples": 3, "rollout_var_cost": 1.0},
        {"specific_action_sampler": Braking(), "sample_null_action": True},
        {"sigma": torch.tensor(1.0, dtype=torch.float64)},
        {"kind": pytorch_mppi.SMPPI, "action_max": torch.tensor([2.0])},
        {"kind": pytorch_mppi.KMPPI},
    ],
    ids=lambda settings: " ".join(settings) or "defaults",
)
def test_an_mppi_controller_gives_the_actions_that_it_gives_alone(settings):
    own = controller(**settings)
    own.command(torch.tensor([0.0, 1, 0]))
    state = copy.deepcopy({name: value for name, value in vars(own).items() if torch.is_tensor(value)})
    (episode,) = wp.run_episodes(described(own), 1, record=True).episodes
    assert all(value.equal(getattr(own, name)) for name, value in state.items())
    for step in range(0, len(episode), own.u_per_command):
        noise = wp.Streams().noise("planner", np.arange(1), step)
        (seed,), (first,) = noise.seeds(), noise.seeds()
        if not step:
            torch.manual_seed(first)
            own.reset()
        torch.manual_seed(seed)
        sent = (own.u_scale * own.command(episode.observations[step])).clamp(-2, 2).reshape(-1, 1)
        assert sent.numpy() == pytest.approx(episode.actions[step : step + len(sent)], abs=2e-3)


@pytest.mark.parametrize("kind", [pytorch_mppi.MPPI, pytorch_mppi.SMPPI, pytorch_mppi.KMPPI])
def test_every_controller_takes_other_sizes_and_another_model(kind):
    for horizon, samples in ((20, 24), (5, 64)):
        runs = wp.run_episodes(described(controller(kind), horizon=horizon, samples=samples), 2)
        assert runs.calls_per_decision == horizon * samples
    swapped = wp.substitute(described(controller(kind)), dynamics=wp.Oracle(), episodes=2, margin=1)
    assert swapped.effect("dynamics").value == pytest.approx(0, abs=0.01)


def test_rollout_samples_and_their_variance_cost_what_they_do_alone():
    def slipping(state, torque):
        return PENDULUM.F(state, torque * (1 + torch.randn_like(torque)))

    own = controller(dynamics=slipping, rollout_samples=400, rollout_var_cost=3.0)
    plans, own.state = torch.linspace(-2, 2, 3)[:, None, None].expand(3, 10, 1), torch.tensor([0.0, 1, 0])
    planner, space = wp.PytorchMPPI(own), wp.Actions.of(gym.spaces.Box(-2, 2, (1,)))
    with running(planner.model()) as runtime:
        score = PlanScorer.of(runtime, own.state[None], space, 1.0)
        theirs, ours = own._compute_rollout_costs(plans)[0], planner._costs(score, plans.numpy()[None])[0]
    assert ours == pytest.approx(theirs.numpy(), rel=0.12)


def test_a_sampler_with_dynamics_of_its_own_is_refused():
    class Bent(Braking):
        def specific_dynamics(self, next_state, state, action, t):
            return 2 * next_state

    with pytest.raises(wp.InputError, match="dynamics of its own"):
        wp.PytorchMPPI(controller(specific_action_sampler=Bent()))


@pytest.mark.parametrize("kind", [wp.RandomShooting, wp.CEM, wp.MPPI, wp.TDMPC2Planner])
def test_a_plan_is_followed_until_the_next_search(kind):
    plans, subject = [], cart(planner=kind(6, 16, replan_every=4))
    watched = wp.Agent(subject, after_step=lambda now, runtime, latent, chosen: plans.append(chosen[0]))
    runs = wp.run_episodes(subject, 1, behaviour=watched, record=True)
    assert np.array_equal(runs.episodes.actions, np.vstack([plan[:4] for plan in plans[::4]]))
    every_step = wp.run_episodes(replace(subject, planner=kind(6, 16)), 1)
    assert runs.calls_per_decision == every_step.calls_per_decision / 4


def test_a_warm_start_skips_the_steps_that_were_taken():
    """As stable-worldmodel's policy does with `receding_horizon`."""
    last, space = np.arange(1, 6).reshape(1, 5, 1) / 10, wp.Actions.of(gym.spaces.Box(-1, 1, (1,)))
    assert wp.CEM(5, 8, replan_every=2).warm_mean(space, last, last).ravel().tolist() == [0.3, 0.4, 0.5, 0, 0]
    with pytest.raises(wp.InputError, match="replan_every"):
        wp.CEM(5, 8, replan_every=6)
    with pytest.raises(wp.InputError, match="at least that many"):
        wp.run_episodes(cart(planner=wp.PerEpisode(lambda: lambda score, rng: [0.0], 5, replan_every=2)), 1)


def test_tdmpc2s_planner_narrows_on_an_optimum_of_many_dimensions():
    best = np.random.default_rng(0).uniform(1.2, 2.8, (3, 21))
    bowl, noise = Bowl(gym.spaces.Box(1, 3, (21,)), best), wp.Streams().noise("planner", np.arange(4))
    chosen, mean = wp.TDMPC2Planner().plan(bowl, None, noise)
    plain = wp.MPPI(3, 512, iterations=8).plan(bowl, None, noise)[0]
    assert np.abs(mean - best).mean() < np.abs(chosen - best).mean() < 0.45
    assert not np.allclose(chosen, plain, atol=0.1)


def tdmpc2_config(motors, multitask):
    sizes = {"latent_dim": 32, "mlp_dim": 32, "enc_dim": 32, "num_enc_layers": 2, "simnorm_dim": 8, "num_q": 2}
    search = {"horizon": 3, "num_samples": 128, "num_elites": 16, "num_pi_trajs": 8, "iterations": 6, "mpc": True}
    search |= {"temperature": 0.5, "min_std": 0.05, "max_std": 2, "log_std_min": -10, "log_std_max": 2}
    heads = {"num_bins": 21, "vmin": -10, "vmax": 10, "dropout": 0.0, "episodic": False}
    discounts = {"discount_denom": 5, "discount_min": 0.95, "discount_max": 0.995, "episode_length": 500}
    tasks = {"tasks": ["a", "b"], "action_dims": [motors, 2], "episode_lengths": [500, 200], "task_dim": 4 * multitask}
    shapes = {"obs": "state", "obs_shape": {"state": (7,)}, "action_dim": motors, "multitask": multitask}
    return SimpleNamespace(**sizes | search | heads | discounts | tasks | shapes)


def test_tdmpc2s_settings_come_from_its_configuration():
    assert wp.TDMPC2Planner.of(SimpleNamespace(cfg=tdmpc2_config(21, False))) == wp.TDMPC2Planner(
        3, 128, 0.99, 8, 16, 8
    )
    several = SimpleNamespace(cfg=tdmpc2_config(4, True))
    assert (wp.TDMPC2Planner.of(several, 1).discount, wp.TDMPC2Planner.of(several, 1).iterations) == (0.975, 6)
    with pytest.raises(wp.InputError, match="task="):
        wp.TDMPC2Planner.of(several)


@pytest.mark.heavy
@pytest.mark.parametrize(("motors", "task"), [(3, None), (21, None), (5, 1)])
def test_tdmpc2_takes_the_actions_of_its_own_code(monkeypatch, motors, task):
    """Both get the same random numbers. TDMPC2_SOURCE names a checkout of nicklashansen/tdmpc2."""
    monkeypatch.syspath_prepend(Path(os.environ["TDMPC2_SOURCE"]) / "tdmpc2")
    monkeypatch.setitem(sys.modules, "hydra", None)
    upstream = __import__("tdmpc2")
    agent, config = upstream.TDMPC2.__new__(upstream.TDMPC2), tdmpc2_config(motors, task is not None)
    torch.nn.Module.__init__(agent)  # its own constructor needs a GPU
    torch.manual_seed(0)
    agent.cfg, agent.device, agent.model = config, "cpu", upstream.WorldModel(config).eval()
    config.compile, agent._prev_mean = False, torch.zeros(3, motors)
    for weight in (*agent.model.parameters(), *agent.model._Qs.params.values(True, True)):
        weight.data.normal_(0, 0.3)
    own = motors if task is None else 2
    space, planner = gym.spaces.Box(-1, 1, (own,)), wp.TDMPC2Planner.of(agent.model, task)
    config.iterations += 2 * (motors >= 20)
    lengths = config.episode_lengths if task else [config.episode_length]
    agent.discount = torch.tensor([agent._get_discount(length) for length in lengths]).squeeze()
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    memory, seen = None, torch.randn(4, 1, 7 if task is None else 5)
    for step, observation in enumerate(seen):
        ours, theirs = (wp.Streams().noise("planner", np.arange(1), step) for _ in range(2))
        with running(wp.from_tdmpc2(agent.model, space, task)) as runtime:
            latent = runtime.observe(None, None, observation.numpy())
            score = PlanScorer.of(runtime, latent, wp.Actions.of(space), planner.discount)
            plans, memory = planner.plan(score, memory, ours)

        def normal(horizon, count, width, device, noise=theirs):
            drawn = torch.tensor(noise.normal(count, horizon, own)[0]).float().swapaxes(0, 1)
            return torch.nn.functional.pad(drawn, (0, width - own))

        def by_weight(weights, noise=theirs):
            return (noise.uniform(1).item() >= weights.cumsum(0)[:-1]).sum()

        monkeypatch.setattr(torch, "randn", normal)
        monkeypatch.setattr(upstream.math, "gumbel_softmax_sample", by_weight)
        padded = torch.nn.functional.pad(observation[0], (0, 7 - observation.shape[1]))
        action = agent.act(padded, t0=not step, eval_mode=True, task=task)
        assert plans[0, 0] == pytest.approx(action[:own].numpy(), abs=2e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("normalised", [True, False, None])
def test_sheeprl_sends_the_actions_of_its_own_player(tmp_path, normalised):
    from lightning import Fabric
    from omegaconf import OmegaConf
    from sheeprl.algos.dreamer_v3.agent import build_agent
    from sheeprl.algos.dreamer_v3.utils import prepare_obs
    from sheeprl.utils.env import make_env
    from sheeprl.utils.utils import dotdict

    original = Path(os.environ["CHECKPOINT"])
    settings = OmegaConf.to_container(OmegaConf.load(original.parent.parent / "config.yaml"), resolve=True)
    settings["algo"]["normalize_actions"] = normalised
    settings["algo"] = {
        name: value for name, value in settings["algo"].items() if value is not None or "norm" not in name
    }
    OmegaConf.save(settings, tmp_path / "config.yaml")
    (tmp_path / "checkpoint").mkdir()
    (copied := tmp_path / "checkpoint/last.ckpt").write_bytes(original.read_bytes())
    subject, config, fabric = wp.from_sheeprl(copied), dotdict(settings), Fabric(accelerator="cpu", devices=1)
    env, state = make_env(config, 0, 0)(), torch.load(copied, weights_only=True)
    weights = (state[name] for name in ("world_model", "actor", "critic"))
    player = build_agent(fabric, (1,), True, config, env.observation_space, *weights)[-1]
    player.init_states()
    assert subject.action_space == env.action_space
    (seen, _), latent, action = env.reset(seed=0), None, None
    for step in range(5):
        with torch.no_grad():
            torch.manual_seed(step)
            theirs = player.get_actions(prepare_obs(fabric, seen, cnn_keys=[]), False, {})[0].reshape(1)
            torch.manual_seed(step)
            latent = subject.model.observe(latent, action, {"state": torch.tensor(seen["state"][None])})
            action = subject.policy(latent)
        assert action[0].numpy() == pytest.approx(theirs.numpy(), abs=1e-4)
        seen = env.step(theirs.numpy())[0]
