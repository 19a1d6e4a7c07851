"""How often a default diagnosis makes each kind of false claim, at the level that the claim really uses.

The diagnosis's own tests are run on simulated paired returns whose true difference is known.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import worldprobe as wp
from worldprobe.checks.catalogue import CHECKS
from worldprobe.core import thresholds
from worldprobe.diagnosis.bound import Bound
from worldprobe.diagnosis.race import Final
from worldprobe.diagnosis.settings import Settings

Draw = Callable[[np.random.Generator, int], np.ndarray]
SETTINGS = Settings()
STUDIES, CHECK_STUDIES, CHECK_EPISODES = 2000, 20_000, 66
MARGIN = thresholds.MARGIN_OF_SPREAD
LEAD = MARGIN / thresholds.MARGIN_OF_LEAD
RARE = thresholds.RARE_EPISODES


def skewed(rng: np.random.Generator, count: int) -> np.ndarray:
    return (rng.lognormal(size=count) - np.exp(0.5)) / np.sqrt(np.e * (np.e - 1))


def rare(rng: np.random.Generator, count: int) -> np.ndarray:
    return ((rng.random(count) < RARE) - RARE) / np.sqrt(RARE * (1 - RARE))


# Paired differences with a mean of 0 and a deviation of 1, which is that of the returns themselves.
SHAPES: dict[str, Draw] = {
    "normal": lambda rng, count: rng.normal(size=count),
    "skewed up": skewed,
    "skewed down": lambda rng, count: -skewed(rng, count),
    "rare gains": rare,
    "rare losses": lambda rng, count: -rare(rng, count),
    "rare gains, with noise": lambda rng, count: rare(rng, count) + 0.05 * rng.normal(size=count),
    "rare losses, with noise": lambda rng, count: -rare(rng, count) + 0.05 * rng.normal(size=count),
}


@dataclass
class Drawn:
    """Stands in for an arm."""

    returns: np.ndarray
    stops: Sequence[int]

    def outcomes(self, stop: int) -> np.ndarray:
        return self.returns[:stop]


def arms(draw: Draw, gain: float, stops: Sequence[int], rng: np.random.Generator) -> tuple[Drawn, Drawn]:
    control = rng.normal(size=stops[-1])
    return Drawn(control + gain + draw(rng, stops[-1]), stops), Drawn(control, stops)


def finals(draw: Draw, gain: float, rng: np.random.Generator) -> tuple[int, float]:
    """How many finals confirm a gain, and their mean number of episodes."""
    final, alpha = Final(wp.Streams(), SETTINGS.looks, MARGIN, LEAD), SETTINGS.alpha_of_a_final(0)
    found = [final.gain(*arms(draw, gain, SETTINGS.looks, rng), alpha) for _ in range(STUDIES)]
    confirmed = sum(one.exceeds(MARGIN) is wp.Verdict.ESTABLISHED for one in found)
    return confirmed, float(np.mean([one.units for one in found]))


def clearances(draw: Draw, rng: np.random.Generator) -> int:
    """How many bounds hold although the true gain is the margin itself, which is the hardest case."""
    looks, alpha = SETTINGS.looks, SETTINGS.alpha_of_bound
    return sum(Bound.of(*arms(draw, MARGIN, looks, rng), alpha, MARGIN).holds for _ in range(STUDIES))


def alarms(draw: Draw, rng: np.random.Generator) -> int:
    alpha = SETTINGS.alpha_of_a_check(len(CHECKS))
    found = (wp.stats.ratio(draw(rng, CHECK_EPISODES), np.ones(CHECK_EPISODES), alpha) for _ in range(CHECK_STUDIES))
    return sum(one.exceeds(MARGIN) is wp.Verdict.ESTABLISHED for one in found)


def main() -> int:
    allowed = SETTINGS.alpha_of_a_check(len(CHECKS)), SETTINGS.alpha_of_a_final(0), SETTINGS.alpha_of_bound
    rows, exceeded = [("allowed", *(f"{alpha:.3%}" for alpha in allowed), None, None)], []
    for name, draw in SHAPES.items():
        rng = wp.Streams().generator(name)
        rates = [wp.stats.rate(alarms(draw, rng), CHECK_STUDIES)]
        rates += [wp.stats.rate(count, STUDIES) for count in (finals(draw, 0, rng)[0], clearances(draw, rng))]
        if any(rate.low > alpha for rate, alpha in zip(rates, allowed, strict=True)):
            exceeded.append(name)
        confirmed, episodes = finals(draw, 4 * MARGIN, rng)
        rows.append((name, *(f"{rate.value:.3%}" for rate in rates), f"{confirmed / STUDIES:.0%}", round(episodes)))
    header = ("differences", "false defect", "false gain", "false clearance", "4 margins found", "in episodes")
    print(wp.Shown(wp.Section("Calibration of claims", tables=[wp.Table("Rates", header, rows)])))
    if exceeded:
        print(f"A rate is surely above what is allowed for: {'; '.join(exceeded)}.")
    return int(bool(exceeded))


if __name__ == "__main__":
    sys.exit(main())
