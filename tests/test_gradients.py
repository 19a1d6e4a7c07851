"""The search uses a model's own gradients where they are true, and where taking them changes nothing."""

import copy

import numpy as np
import pytest
from agents import cart
from mistakes import explored

import worldprobe as wp
from worldprobe.evidence.gradients import gradients
from worldprobe.fixes import Observation
from worldprobe.repairs.adapter import fit_adapter
from worldprobe.repairs.tuning import Guess

LOGS = explored(cart())
STEP = np.float32([[1, 0], [0.3, 1]])
PUSH = np.float32([[0.09, 0.3]])


def case_of(observe, arrays):
    array = pytest.importorskip({"jax": "jax.numpy"}.get(arrays, arrays)).asarray
    step, push = array(STEP), array(PUSH)
    model = wp.WorldModel(
        observe=observe,
        predict=lambda z, a: z @ step + a @ push,
        reward=lambda z, a, n: -(n[:, 0] ** 2) - 0.1 * n[:, 1] ** 2,
        value=lambda z: -(z**2).sum(1),
        arrays=arrays,
    )
    return wp.Case.of(wp.Subject(model, episodes=LOGS), LOGS, 0.05, wp.Streams())


def has_gradients(case):
    windows = case.halves.screen
    with case.running():
        return gradients(windows, windows.model, windows.flat_seen, windows.intact) is not None


@pytest.mark.parametrize("arrays", ["torch", "jax"])
def test_gradients_give_the_slope_that_nudges_do(arrays):
    case = case_of(lambda z, a, seen: 2 * seen + 0.3, arrays)
    guess = Guess(case.halves.train, (Observation(gains={0: 0.8, 1: 0.7}, offsets={0: 0.1, 1: -0.1}),))
    with case.running():
        nudged, exact = (guess.normal_equations(guess.knobs, among) for among in (0, 100))
    assert case.halves.train.has_gradients
    assert exact[0] == pytest.approx(nudged[0], abs=0.05 * np.abs(nudged[0]).max())


def test_an_adapter_that_is_fitted_by_gradients_is_as_good_as_by_nudges():
    case = case_of(lambda z, a, seen: seen + 0.8 * seen.flip(1) * seen.new_tensor([1, 0]), "torch")
    adapter = fit_adapter(case, case.subject.model)
    assert case.halves.train.has_gradients
    case.halves.train.has_gradients = False
    nudged = fit_adapter(case, case.subject.model)
    assert adapter.support(case).removed.value > 0.9 * nudged.support(case).removed.value


def test_stand_in_gradients_are_not_used():
    torch = pytest.importorskip("torch")
    assert not has_gradients(case_of(lambda z, a, x: 2 * x.detach(), "torch"))
    assert not has_gradients(case_of(lambda z, a, x: torch.tensor(2 * x.numpy()), "torch"))
    assert not has_gradients(case_of(lambda z, a, x: x + (2 * x.round() - x).detach(), "torch"))


def test_a_torch_model_is_left_as_it_was():
    torch = pytest.importorskip("torch")

    class Encoder(torch.nn.Module):
        def __init__(self, logs):
            super().__init__()
            self.weight, self.trace = torch.nn.Parameter(2 * torch.eye(2)), [] if logs else None

        def forward(self, z, a, seen):
            hidden = seen @ self.weight
            if self.trace is not None:
                self.trace.append(hidden[:, 0])
            return hidden

    pure, logging = Encoder(logs=False), Encoder(logs=True)
    assert has_gradients(case_of(pure, "torch"))
    assert pure.weight.grad is None
    assert not has_gradients(case_of(logging, "torch"))
    assert not any(kept.requires_grad for kept in copy.deepcopy(logging).trace)


def test_a_jax_model_keeps_no_tracer():
    kept = {"mean": 0.0}

    def observe(z, a, seen):
        kept["mean"] = 0.9 * kept["mean"] + 0.1 * seen.mean()
        return 2 * seen

    assert not has_gradients(case_of(observe, "jax"))
    assert np.isfinite(np.asarray(kept["mean"]))
