"""Ridge against scikit-learn, unit ablation against a hook loop, and head patching against TransformerLens."""

import functools

import numpy as np
import torch

import worldprobe as wp
from benchmarks.timing import race
from worldprobe.interpret.probing.fitting import PENALTIES, Split, ridge_probe

GPT2 = "openai-community/gpt2"


def ridge():
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import StandardScaler

    rng = np.random.default_rng(0)
    x = rng.normal(size=(60_000, 512))
    y = x[:, :16] + rng.normal(size=(60_000, 16))
    split, orders = Split(*np.split(np.arange(60_000), [50_000, 55_000])), [rng.permutation(50_000) for _ in range(20)]

    def ours():
        return np.hstack([fit.predicted for fit in ridge_probe(x.__getitem__, y, split, PENALTIES, orders)])

    def theirs():
        train, held, test = np.split(StandardScaler().fit(x[:50_000]).transform(x), [50_000, 55_000])
        stacked = np.hstack([y[:50_000], *(y[order] for order in orders)])
        fits = [Ridge(penalty).fit(train, stacked) for penalty in PENALTIES]
        best = np.argmin(
            [((held @ f.coef_[:16].T + f.intercept_[:16] - y[split.validation]) ** 2).sum(0) for f in fits], axis=0
        )
        return np.column_stack(
            [test @ fits[b].coef_[k] + fits[b].intercept_[k] for k, b in enumerate(np.tile(best, 21))]
        )

    return race(ours, theirs, lambda a, b: np.abs(a - b).max() < 1e-8, rounds=2)


def gru_units(batch):
    """Both sides give each unit's mean effect. Ours also runs its sham; its intervals are computed when asked for."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    cell, head, inputs = torch.nn.GRUCell(32, 256), torch.nn.Linear(256, 1), torch.randn(batch, 15, 32)

    def rollout(steps):
        hidden = None
        for step in steps.unbind(1):
            hidden = cell(step, hidden)
        return head(hidden)[:, 0]

    def ours():
        return wp.ablate(wp.Forward(rollout, inputs), wp.Layer(cell, each=1), "zero", controls=0).matrix()[0]

    def zero(unit, module, arguments, output):
        output[:, unit] = 0

    @torch.no_grad()
    def theirs():
        intact, effects = rollout(inputs).mean(), []
        for unit in range(256):
            with cell.register_forward_hook(functools.partial(zero, unit)):
                effects.append(float(rollout(inputs).mean() - intact))
        return np.array(effects)

    return race(ours, theirs, lambda a, b: np.abs(a - b).max() < 1e-5)


def _indirect_objects():
    """GPT-2, prompts in mirrored pairs with one name swapped, and the metric on logits."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(2)
    plain, tokens = AutoModelForCausalLM.from_pretrained(GPT2).eval(), AutoTokenizer.from_pretrained(GPT2)
    names = [(" Mary", " John"), (" Tom", " James"), (" Dan", " Sid"), (" Amy", " Martin")]
    prompts = [
        f"{tokens.bos_token}When{a} and{b} went to the shops,{giver} gave the bag to"
        for a, b in names
        for giver in (b, a)
    ]
    clean = tokens(prompts, return_tensors="pt", add_special_tokens=False).input_ids
    answers = torch.tensor(
        [tokens.encode("".join(pair[::s]), add_special_tokens=False) for pair in names for s in (1, -1)]
    )

    def difference(logits):
        right, wrong = logits[:, -1].gather(1, answers).T
        return right - wrong

    return plain, clean, clean[torch.arange(8) ^ 1], difference


def _sweep(method, plain, clean, corrupted, difference, **options):
    heads = wp.Layer("transformer.h.*.attn.c_proj", side="input", each=64)
    bench = wp.Forward(plain, corrupted, lambda out: difference(out.logits))
    return method(bench, heads, clean, both_ways=False, **options).matrix()


def _checked_attribution(*arguments, **options):
    found = wp.attribute(*arguments, **options)
    assert found.claims
    return found


def gpt2_attribution(checked=False):
    task = _indirect_objects()
    return race(
        lambda: _sweep(_checked_attribution, *task) if checked else _sweep(wp.attribute, *task, controls=0),
        lambda: _sweep(wp.patch, *task, controls=0),
        lambda a, b: np.corrcoef(a.ravel(), b.ravel())[0, 1] > 0.9,
    )


def gpt2_heads():
    from transformer_lens import patching
    from transformer_lens.model_bridge import TransformerBridge

    _, clean, corrupted, difference = task = _indirect_objects()
    lens = TransformerBridge.boot_transformers(GPT2, device="cpu")
    lens.enable_compatibility_mode()

    @torch.no_grad()
    def theirs():
        logits, cache = lens.run_with_cache(clean)
        high, low = difference(logits).mean(), difference(lens(corrupted)).mean()
        return patching.get_act_patch_attn_head_out_all_pos(
            lens, corrupted, cache, lambda out: (difference(out).mean() - low) / (high - low)
        ).numpy()

    return race(lambda: _sweep(wp.patch, *task, controls=0), theirs, lambda a, b: np.abs(a - b).max() < 1e-4, rounds=1)
