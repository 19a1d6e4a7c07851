import copy
import inspect
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensordict
import torch
from agents import Cart, cart, cart_reward
from simulators import JaxCart

import worldprobe as wp

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


class Recurrent(torch.nn.Module):
    """The cart's true dynamics, carried beside a GRU's memory in a dict latent."""

    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.norm, self.gain = torch.nn.GRUCell(2, 8), torch.nn.BatchNorm1d(2).eval(), gain

    def observe(self, latent, action, observation):
        assert observation.device == self.cell.weight_hh.device
        return {"memory": self.cell(self.norm(observation), latent and latent["memory"]), "state": observation}

    def predict(self, latent, action, rng):
        speed = latent["state"][:, 1] + 0.3 * self.gain * action[:, 0]
        state = torch.stack([latent["state"][:, 0] + 0.3 * speed, speed], 1)
        state = (
            state + 1e-3 * torch.randn(state.shape, generator=rng, device=state.device) + 1e-3 * torch.randn_like(state)
        )
        return self.observe(latent, action, state)

    def subject(self):
        return cart(
            observe=self.observe,
            predict=self.predict,
            reward=lambda z, a, n: cart_reward(z["state"], a, n["state"]),
            decode=lambda z: z["state"],
            arrays="torch",
        )


@pytest.mark.parametrize("device", DEVICES)
def test_a_torch_gru_with_a_dict_latent(device):
    healthy, faulty = (wp.diagnose(Recurrent(gain).to(device).subject(), episodes=40) for gain in (1.0, -1.0))
    assert healthy.valid
    assert not healthy.findings
    assert "repeatability" not in {claim.check for claim in healthy.claims}
    assert faulty.findings[0].component == "dynamics"


def test_a_module_in_training_mode_is_caught_and_left_unchanged():
    network = Recurrent().train()
    before, generator = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    report = wp.diagnose(network.subject())
    assert not report.valid
    assert ".eval()" in report.findings[0].summary
    assert network.norm.training
    assert all(value.equal(before[name]) for name, value in network.state_dict().items())
    assert torch.get_rng_state().equal(generator)


def test_a_forgotten_arrays_argument_is_named():
    subject = replace(cart(predict=lambda z, a: torch.as_tensor(z)), max_steps=1)
    with pytest.raises(wp.InputError, match='arrays="torch"'):
        wp.run_episodes(subject, 2)


def jax_cart(gain):
    @jax.jit
    def predict(latent, action, rng):
        speed = latent[:, 1] + 0.3 * gain * action[:, 0]
        return jnp.stack([latent[:, 0] + 0.3 * speed, speed], 1) + 1e-3 * jax.random.normal(rng, latent.shape)

    return cart(predict=predict, reward=jax.jit(cart_reward), arrays="jax")


def test_a_jax_model():
    assert np.array_equal(*(wp.run_episodes(jax_cart(1.0), 4).returns for _ in range(2)))
    assert wp.rollouts(jax_cart(1.0), wp.collect(cart(), 10), horizon=2).error("recursive", "mae").max() < 0.01


@pytest.mark.heavy
@pytest.mark.parametrize("in_jax", [False, True], ids=["step by step", "compiled, in a JAX simulator"])
def test_a_jax_model_is_diagnosed(in_jax):
    healthy, faulty = (jax_cart(gain).with_parts(compiled=in_jax) for gain in (1.0, -1.0))
    env = JaxCart() if in_jax else healthy.env
    assert not wp.diagnose(replace(healthy, env=env), episodes=40).findings
    assert wp.diagnose(replace(faulty, env=env), episodes=40).findings[0].component == "dynamics"


def test_the_command_line_imports_no_numerical_library_at_startup():
    code = "import sys, worldprobe.cli.main; print(*sorted({'torch', 'jax', 'scipy', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_every_public_module_resolves_when_it_is_accessed_first():
    module_names = [name for name in wp.__all__ if inspect.ismodule(getattr(wp, name))]
    assert "stats" in module_names
    for name in module_names:
        subprocess.run([sys.executable, "-c", f"import worldprobe; worldprobe.{name}"], check=True)


@pytest.mark.parametrize(
    ("arrays", "halved"),
    [("torch", lambda x: x.bfloat16()), ("jax", lambda x: x.astype(jnp.bfloat16)), ("numpy", np.float16)],
)
def test_small_rewards_count_beside_a_large_value_in_half_precision(arrays, halved):
    heads = {"reward": lambda z, a, n: halved(0.05 * a[:, 0]), "value": lambda z: halved(0 * z[:, 0] + 3000)}
    subject = cart(planner=wp.RandomShooting(1, 64), predict=lambda z, a: z, arrays=arrays, **heads)
    assert wp.run_episodes(subject, 2, record=True).episodes.actions.min() > 0.7


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", [torch.float32, torch.float64, torch.bfloat16])
def test_inputs_have_the_precision_of_the_network_whatever_else_it_reaches(device, precision):
    data = {kind: torch.zeros(1000, 8, dtype=kind) for kind in (torch.float16, torch.float32, torch.float64)}
    network = torch.nn.Linear(3, 2).to(device, precision)

    def predict(latent, action):
        assert (latent.dtype, action.dtype, latent.device.type, len(data)) == (precision, precision, device, 3)
        return network(torch.cat([latent, action], 1))

    assert np.isfinite(wp.run_episodes(replace(cart(predict=predict, arrays="torch"), max_steps=2), 2).returns).all()


def test_an_embedding_that_shrinks_its_own_weights_is_left_unchanged():
    tasks = torch.nn.Embedding(2, 2, max_norm=0.01)
    before = tasks.weight.clone()
    wp.run_episodes(cart(predict=lambda z, a: z + tasks(torch.tensor([0])), arrays="torch"), 1)
    assert tasks.weight.equal(before)


@tensordict.tensorclass
class Typed:
    state: torch.Tensor


@jax.tree_util.register_pytree_node_class
class Tree:
    def __init__(self, state):
        self.state = state

    def tree_flatten(self):
        return (self.state,), "a remark"

    @classmethod
    def tree_unflatten(cls, remark, children):
        return cls(*children)


@pytest.mark.parametrize(
    ("arrays", "pack", "unpack"),
    [
        ("torch", lambda x: tensordict.TensorDict({"inner": {"x": x}}, [len(x)]), lambda z: z["inner", "x"]),
        ("torch", lambda x: Typed(x, batch_size=[len(x)]), lambda z: z.state),
        ("jax", Tree, lambda z: z.state),
    ],
)
def test_latents_in_the_libraries_own_containers(arrays, pack, unpack):
    def predict(latent, action):
        state = unpack(latent)
        speed = state[:, 1] - 0.3 * action[:, 0]
        return pack((torch if arrays == "torch" else jnp).stack([state[:, 0] + 0.3 * speed, speed], 1))

    parts = {"observe": lambda z, a, o: pack(o), "predict": predict, "decode": unpack, "arrays": arrays}
    subject = cart(
        planner=wp.CEM(4, 8, iterations=1), reward=lambda z, a, n: cart_reward(unpack(z), a, unpack(n)), **parts
    )
    subject = replace(subject, max_steps=8)
    logs = wp.collect(subject, 40)
    assert wp.nests.flatten(wp.latents(subject, logs)) == pytest.approx(logs.observations, abs=1e-5)
    assert wp.ablate(wp.Imagined(subject, logs, horizon=2), wp.Latent(units=0), "zero").sham is None
    if arrays == "torch":  # JAX would compile each small operation anew
        assert "sign" in wp.diagnose(replace(subject, env=None, episodes=logs)).findings[0].summary


def dropping(share, where="predict"):
    """The exact cart, through a wide layer with dropout."""
    wide = torch.nn.Linear(2, 16, bias=False)
    narrow = torch.nn.Linear(16, 2, bias=False)
    wide.weight.data = torch.randn(16, 2, generator=torch.Generator().manual_seed(0))
    narrow.weight.data = torch.linalg.pinv(wide.weight.data)
    network = torch.nn.Sequential(wide, torch.nn.Dropout(share), narrow)

    def step(state, action):
        return state @ torch.tensor([[1, 0], [0.3, 1]]) + action * torch.tensor([0.09, 0.3])

    parts = {"predict": lambda z, a: network(step(z, a))}
    if where == "observe":
        parts = {"predict": step, "observe": lambda z, a, o: network(o), "decode": lambda z: z}
    return network, cart(planner=wp.CEM(6, 16, iterations=2), arrays="torch", **parts)


@pytest.mark.parametrize(
    ("where", "part"), [("predict", "dynamics"), pytest.param("observe", "perception", marks=pytest.mark.heavy)]
)
def test_dropout_that_is_left_on_is_the_cause(where, part):
    network, subject = dropping(0.9, where)
    (finding,) = wp.diagnose(subject, effort="quick", workers=1).findings
    assert (finding.component, finding.basis, finding.repair.code.count("EvalMode")) == (part, "cause", 1)
    assert "Dropout is on" in finding.summary
    assert all(module.training for module in network.modules())
    (finding,) = wp.diagnose(replace(subject, env=None, episodes=wp.collect(cart(), 40))).findings
    assert (finding.component, ".eval()" in str(finding.claim)) == (part, True)


def test_dropout_that_is_off_or_harmless_is_no_finding():
    logs = wp.collect(cart(Cart(noise=0.2)), 40)
    network, subject = dropping(0.001)
    report = wp.diagnose(replace(subject, env=None, episodes=logs))
    assert (report.findings, "Dropout is on" in str(report)) == ([], True)
    network.eval()
    assert "Dropout" not in str(wp.diagnose(replace(subject, env=None, episodes=logs)))
