"""The few simple terms that explain a residual: a constant, a channel, its sign, its square, a sine or a product.

A term is written as text, such as "sign(x1)" or "x0*a1". A letter names a group of variables, and the number a
channel in it. "1" is the constant, and "effort" the sum of the squared actions, "a".
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from worldprobe.core import arrays
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.errors import InputError

CONSTANT, EFFORT = "1", "effort"
_FACTOR = re.compile(r"(?:(sign|abs|sin|cos)\()?([a-z])(\d+)\)?")
_MOST_TO_MULTIPLY = 16
_BEAM = 8
_ALIKE = 0.01
"""Terms whose errors differ by this share of the whole fit alike, and the simpler is taken."""
_KEPT_ROWS = 0.97
"""The rest, such as contacts, would decide a least-squares fit."""

DRY_FRICTION, DAMPING, DRAG = r"sign\(x{speed}\)", r"x{speed}", r"abs\(x{speed}\)\*x{speed}"
"""The patterns of the forces that resist a speed."""

Variables = Mapping[str, Tensor]
"""By letter, `[rows, channels]`. It always holds the actions."""


def as_numbers(actions: Tensor, middle: float) -> Tensor:
    """`[B, A]`. A Discrete action is its distance from the `middle` of the labels."""
    return arrays.summable(actions)[:, None] - middle if actions.ndim == 1 else arrays.summable(actions)


def value_of(term: str, variables: Variables) -> Tensor:
    actions = variables["a"]
    if term == EFFORT:
        return (actions**2).sum(1)
    value = 0 * actions[:, 0] + 1
    if term == CONSTANT:
        return value
    for factor in term.split("*"):
        match = _FACTOR.fullmatch(factor)
        if match is None or match[2] not in variables:
            raise InputError(f'{term!r} is no term. Write one like "1", "x0", "sign(x1)" or "x0*a1".')
        column = variables[match[2]][:, int(match[3])]
        value = value * (getattr(arrays.namespace(column), match[1])(column) if match[1] else column)
    return value


def total(weights: Mapping[str, float], variables: Variables) -> Tensor:
    return sum(weight * value_of(term, variables) for term, weight in weights.items())


def letters(term: str) -> set[str]:
    """The groups of variables that a term reads."""
    return {"a"} if term == EFFORT else {match[2] for match in _FACTOR.finditer(term)}


def spelled(term: str, names: Mapping[str, Sequence[str]]) -> str:
    """The term with the user's names for its channels."""
    if term == EFFORT:
        return "sum(action**2)"
    factors = []
    for function, letter, channel in _FACTOR.findall(term):
        name = names[letter][int(channel)]
        factors.append(f"{function}({name})" if function else name)
    if len(factors) == 2 and factors[0] == factors[1]:
        return f"{factors[0]}**2"
    return " * ".join(factors)


def matches(term: str, pattern: str, speeds: Iterable[int]) -> bool:
    """`speeds` are the channels that "{speed}" stands for."""
    return bool(re.fullmatch(pattern.replace("{speed}", f"({'|'.join(map(str, speeds))})"), term))


def library(variables: Mapping[str, Array], plain: str = "") -> list[str]:
    """Every term to try, the simplest first. The groups in `plain` enter only as they are."""
    live = []
    for letter, values in variables.items():
        live += [f"{letter}{channel}" for channel in np.flatnonzero(values.std(0) > 0)]
    bent = [name for name in live if name[0] not in plain]
    terms = [CONSTANT, *bent]
    if value_of(EFFORT, variables).std() > 0:
        terms.append(EFFORT)
    for form in ("{0}*{0}", "sign({0})", "abs({0})", "sin({0})", "cos({0})", "abs({0})*{0}"):
        terms += map(form.format, bent)
    terms += [name for name in live if name not in bent]
    if len(bent) <= _MOST_TO_MULTIPLY:
        terms += map("*".join, itertools.combinations(bent, 2))
    return terms


@dataclass(frozen=True, eq=False)
class Fit:
    """`weights` is `[terms, targets]`."""

    terms: Sequence[str]
    weights: Array

    @staticmethod
    def of(terms: Sequence[str], variables: Variables, targets: Array) -> "Fit":
        inputs = columns_of(terms, variables)
        missed = ((targets - inputs @ np.linalg.lstsq(inputs, targets)[0]) ** 2).sum(1)
        kept = missed <= np.quantile(missed, _KEPT_ROWS)
        return Fit(terms, np.linalg.lstsq(inputs[kept], targets[kept])[0])

    def __call__(self, variables: Variables) -> Array:
        return np.asarray(columns_of(self.terms, variables) @ self.weights)


def columns_of(terms: Sequence[str], variables: Variables) -> Array:
    return np.column_stack([value_of(term, variables) for term in terms]).astype(np.float64)


def _left_by_each(columns: Array, targets: Array, chosen: Sequence[int]) -> Array:
    """The squared error that is left once each column has joined the chosen ones."""
    basis = np.linalg.qr(columns[:, chosen])[0]
    new, left = (values - basis @ (basis.T @ values) for values in (columns, targets))
    return np.asarray((left**2).sum() - ((new.T @ left) ** 2).sum(1) / ((new**2).sum(0) + 1e-9))


def best_columns(columns: Array, targets: Array, most: int, given: Sequence[int] = ()) -> list[tuple[int, ...]]:
    """The best choice of one column beside those `given`, of two, and so on. Of equals, the earliest win."""
    columns = columns / (np.linalg.norm(columns, axis=0) + 1e-300)
    beam, choices = [tuple(given)], []
    whole = _left_by_each(columns, targets, beam[0]).max()
    for _ in range(most):
        options: dict[frozenset[int], tuple[float, tuple[int, ...]]] = {}
        for chosen in beam:
            left = _left_by_each(columns, targets, chosen)
            for index in np.argsort(left)[:_BEAM].tolist():
                if index not in chosen:
                    options[frozenset((*chosen, index))] = left[index], (*chosen, index)
        if not options:
            break
        ranked = sorted(options.values())
        beam = [chosen for _, chosen in ranked[:_BEAM]]
        least = max(ranked[0][0], 0.0)
        alike = [chosen for left, chosen in ranked if left <= least + min(_ALIKE * whole, least + 1e-9 * whole)]
        choices.append(min(alike, key=sum))
    return choices


def best_terms(
    terms: Sequence[str], variables: Variables, targets: Array, most: int, given: Sequence[str] = ()
) -> list[Fit]:
    """The best fit with one term beside those `given`, with two, and so on. All targets share their terms."""
    choices = best_columns(columns_of(terms, variables), targets, most, list(map(terms.index, given)))
    return [Fit.of([terms[index] for index in chosen], variables, targets) for chosen in choices]
