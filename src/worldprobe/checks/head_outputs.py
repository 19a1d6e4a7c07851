"""Heads whose output is constant, capped, random, not finite or blind to the state, on real steps."""

from collections.abc import Iterator

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import FITTING, Case, Need
from worldprobe.evidence.experience import sample_rows
from worldprobe.evidence.readings import correlation, read_head, truth_of, varies
from worldprobe.results.sections import Claim, Section

REWARD_OUTPUT = "reward-output"
_MOST_ROWS = 4000


def _capped(guess: Array, real: Array) -> bool:
    """Whether the head is the truth within its own extremes, and those hide much of the truth."""
    within = np.clip(real, guess.min(), guess.max())
    piled = max(np.mean(guess == guess.max()), np.mean(guess == guess.min())) * len(guess) > 1
    hidden, missed = np.mean((within - real) ** 2), np.mean((within - guess) ** 2)
    return bool(
        piled
        and hidden > thresholds.REWARD * real.var()
        and missed < thresholds.NEARLY_EXACT * hidden
        and missed < thresholds.RESTORED * within.var()
    )


def _mistake(name: str, guess: Array, again: Array, real: Array, plans: bool) -> str | None:
    if not varies(real):
        return None
    if not varies(guess):
        return (
            f"The {name} head is constant: it returns {guess[0]:.3g} for every state. Check its weights and settings."
        )
    noise = np.var(guess - again) / 2
    # A reward head may sample as the real reward does. The real one is then as far from a sample as another sample is.
    samples = name == "reward" and np.var(real - guess) > (1 + thresholds.MOSTLY_LUCK) * noise
    if plans and not samples and noise > thresholds.NOISY_HEAD * guess.var():
        return f"The {name} head is noisy: it returns something else at each call. Look for dropout or sampling."
    if name == "reward" and _capped(guess, real):
        return (
            f"The reward is clipped to [{guess.min():.3g}, {guess.max():.3g}], while the real one runs from "
            f"{real.min():.3g} to {real.max():.3g}. Widen the head's range."
        )
    return None


def _ignores_the_state(case: Case, rows: Array, guess: Array, real: Array) -> bool:
    if not (varies(guess) and varies(real)) or correlation(guess, real) > thresholds.REVERSED_HEAD:
        return False
    backwards = nests.take(case.latents, np.arange(nests.rows(case.latents))[::-1].copy())
    with case.running() as runtime:
        return np.array_equal(read_head(runtime, "reward", backwards, case.data, rows), guess)


def _claims(case: Case) -> Iterator[Claim]:
    data, latents = case.data, case.latents
    for name in filter(case.subject.model.has, ("reward", "value")):
        truth = truth_of(name, data, case.subject.gamma)
        assert truth is not None
        # Where only the last step pays otherwise, a constant reward is right, and the ending is `done`'s to tell.
        if name == "reward" and np.any(data.terminals) and not varies(truth.values[data.remaining > 1]):
            truth = truth._replace(rows=np.flatnonzero(data.remaining > 1))
        if not len(rows := sample_rows(truth.rows, _MOST_ROWS, case.streams.generator("head outputs"))):
            continue
        with case.running() as runtime:
            guess, again = (read_head(runtime, name, latents, data, rows) for _ in range(2))
        plans = case.subject.acts and case.subject.planner is not None
        if broken := 1 - np.isfinite(guess).mean():
            summary = f"The {name} head returns NaN or infinity on {broken:.0%} of real steps, from finite latents."
            yield Claim(f"{name}-output", Verdict.ESTABLISHED, summary, Component.OBJECTIVE)
        elif name == "reward" and _ignores_the_state(case, rows, guess, truth.values[rows]):
            summary = "The reward head ignores the state and depends on the action alone. Look for a term that is lost."
            yield Claim(REWARD_OUTPUT, Verdict.ESTABLISHED, summary)
        elif np.isfinite(again).all() and (words := _mistake(name, guess, again, truth.values[rows], plans)):
            # A head that reads a constant latent, or a clipped one, is not to blame. Other evidence places the fault.
            noisy = not np.array_equal(guess, again)
            yield Claim(f"{name}-output", Verdict.ESTABLISHED, words, Component.OBJECTIVE if noisy else None)


CHECK = Check(
    "head outputs",
    lambda case: Section("", claims=list(_claims(case))),
    (Need.REWARDS, *FITTING),
    weights=mistakes(Topic.REWARD, REWARD_OUTPUT) | mistakes(Topic.VALUE, "value-output"),
)
