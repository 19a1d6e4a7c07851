"""Each trap here gives a silently wrong answer with naive hooks."""

from collections import namedtuple
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn

import worldprobe as wp

torch.manual_seed(0)
X = torch.randn(6, 3)
Pair = namedtuple("Pair", "first second")


def zeroed(function, site, inputs=X):
    return wp.ablate(wp.Forward(function, inputs), site, "zero", controls=0).cases[0].reading.outputs


def test_a_module_called_many_times():
    cell = nn.Identity()

    def three_calls(x):
        return torch.stack([cell(x[:, :1] * k)[:, 0] for k in (1, 2, 3)], 1)

    intact = three_calls(X).numpy()
    assert not zeroed(three_calls, wp.Layer(cell)).any()
    assert zeroed(three_calls, wp.Layer(cell, call=1)) == pytest.approx(intact * [1, 0, 1])
    patched = wp.patch(wp.Forward(three_calls, X), wp.Layer(cell), source=X + 1).cases[0].reading.outputs
    assert patched == pytest.approx(three_calls(X + 1).numpy())
    with pytest.raises(wp.InputError, match="never called 4 times"):
        zeroed(three_calls, wp.Layer(cell, call=3))


def test_a_later_in_place_relu_does_not_change_what_was_saved():
    network = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True))
    result = wp.ablate(wp.Forward(network, X), wp.Layer("0"), "mean")
    assert result.cases[0].reading.outputs[0] == pytest.approx(network[0](X).mean(0).relu().detach().numpy(), abs=1e-6)


def test_an_in_place_module_whose_result_is_ignored():
    relu = nn.ReLU(inplace=True)
    assert not zeroed(lambda x: (relu(x), x)[1], wp.Layer(relu)).any()


def test_sites_that_match_nothing_or_never_fire():
    network, attention = nn.Sequential(nn.Linear(3, 2)), nn.MultiheadAttention(3, 1)
    for function, site, message in (
        (network, wp.Layer("encoder"), "No submodule matches"),
        (network, wp.Layer("0", units=[5]), "units are 0 to 1"),
        (lambda x: network[0].forward(x), wp.Layer("0"), r"direct \.forward"),
        (lambda x: attention(x, x, x)[0], wp.Layer("out_proj"), "out_proj was never called"),
    ):
        with pytest.raises(wp.InputError, match=message):
            zeroed(function, site)


def test_a_module_that_has_already_run_compiled():
    compiled = torch.compile(nn.Sequential(nn.Linear(3, 2), nn.Tanh()), backend="eager")
    with torch.no_grad():
        assert compiled(X).any()
    assert not zeroed(compiled, wp.Layer("0")).any()


@pytest.mark.parametrize(("pack", "path"), [(Pair, 1), (lambda a, b: {"a": a, "b": (b,)}, ("b", 0))])
def test_tuple_and_dict_outputs(pack, path):
    class Split(nn.Module):
        def forward(self, x):
            return pack(x, 2 * x)

    split = Split()

    def total(x):
        return sum(wp.nests.leaves(split(x)))

    assert zeroed(total, wp.Layer(split, path=path)) == pytest.approx(X.numpy())
    with pytest.raises(wp.InputError, match="holds 2 tensors"):
        zeroed(total, wp.Layer(split))


def test_inputs_keywords_and_axes():
    cell, conv = nn.GRUCell(3, 3), nn.Conv1d(1, 2, 1)
    assert zeroed(lambda x: cell(x, hx=x), wp.Layer(cell, side="input", path="hx")) == pytest.approx(
        cell(X).detach().numpy()
    )
    outputs = zeroed(conv, wp.Layer(conv, units=0, axis=1), X[:, None])
    assert not outputs[:, :3].any()
    assert outputs[:, 3:].all()


def test_the_users_hooks_and_gradients_survive_even_an_exception():
    network = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    network[0].register_forward_hook(lambda module, inputs, output: output + 1)
    expected, calls = network(X), []

    def fragile(x):
        calls.append(network(x))
        return calls[-1] if len(calls) < 2 else 1 / 0

    with pytest.raises(wp.InputError, match="ZeroDivisionError"):
        zeroed(fragile, wp.Layer("0"))
    assert [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in network] == [1, 0]
    assert all(parameter.requires_grad for parameter in network.parameters())
    assert torch.is_grad_enabled()
    assert network(X).equal(expected)


@pytest.mark.parametrize("mixer", [nn.Identity(), nn.BatchNorm1d(12), nn.Softmax(0)], ids=str)
def test_a_sweep_equals_a_plain_hook_loop_even_if_rows_interact(mixer):
    network = nn.Sequential(nn.Linear(3, 12), mixer, nn.Tanh(), nn.Linear(12, 1))
    result = wp.ablate(wp.Forward(network, X, lambda y: y[:, 0] ** 2), wp.Layer("0", each=1), "zero")
    expected = []
    for unit in [None, *range(12)]:
        handle = network[0].register_forward_hook(
            lambda m, i, out, u=unit: out * torch.tensor([k != u for k in range(12)])
        )
        expected.append((network(X) ** 2).mean().item())
        handle.remove()
    assert result.matrix()[0] == pytest.approx(np.array(expected[1:]) - expected[0], abs=1e-6)
    assert result.plot().data[0].type == "heatmap"


def test_a_padded_transformer_and_what_differs_only_by_position():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    place, tokens, padding = nn.Identity(), torch.randn(8, 5, 4), (torch.arange(5) > 3).expand(8, 5)
    positions = torch.randn(5, 4)
    bench = wp.Forward(
        lambda x: encoder(x + place(positions.expand(len(x), 5, 4)), src_key_padding_mask=padding)[:, 0, 0], tokens
    )
    result = wp.ablate(
        bench, {"place": wp.Layer(place), "value": wp.Layer("layers.0.self_attn", side="input", path=2)}, "mean"
    )
    assert result.sham is None
    assert np.abs(result["place", "mean"].change).max() < 1e-6 < np.abs(result["value", "mean"].change).max()


class Counted(nn.Linear):
    calls: ClassVar = []

    def forward(self, x):
        self.calls.append(1)
        return super().forward(x)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.randn(len(x), self.out_features)


class Leaky(nn.Linear):
    """It remembers its last output, as a spiking layer does."""

    def forward(self, x):
        self.last = super().forward(x) + 0.5 * self.last
        return self.last


@pytest.mark.parametrize("kind", [Counted, Noisy, Leaky])
def test_a_sweep_that_skips_earlier_layers_gives_what_plain_runs_give(kind):
    torch.manual_seed(0)
    layers, inputs = nn.ModuleList([kind(12, 12) for _ in range(3)]), torch.randn(200, 12)

    def twice(x):
        for layer in layers:
            layer.last = 0
        for layer in [*layers, *layers]:
            x = layer(x).tanh_()
        return x

    bench = wp.Forward(twice, inputs)
    Counted.calls.clear()
    swept = wp.ablate(bench, [wp.Layer(layer, call=1, each=1) for layer in layers], "zero", controls=0)
    assert len(Counted.calls) < 36 * 6 / 2
    assert all(np.array_equal(case.reading.outputs, bench.run(case.edits).outputs) for case in swept.cases)
    assert not any("forward" in vars(layer) for layer in layers)
