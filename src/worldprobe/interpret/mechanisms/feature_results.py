"""What a sparse autoencoder's features are, and how much of the model survives them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from worldprobe.core import arrays, nests, stats, thresholds
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.errors import InputError
from worldprobe.core.pictures import cameras_of
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Verdict
from worldprobe.fitting.autoencoder import Autoencoder
from worldprobe.interpret.editing.benches import Bench, Reading
from worldprobe.interpret.editing.sites import Site, along
from worldprobe.interpret.editing.states import States
from worldprobe.interpret.mechanisms.sparsity import SparsityTest
from worldprobe.results.base import Result
from worldprobe.results.pictures import filmstrip
from worldprobe.results.sections import Chart, Claim, Filmstrip, Section, Series, Table, judged, undecided, untested

FEATURES, PCA, MEAN = "sparse features", "PCA", "the mean"
_SHOWN, _FRAMES = 8, 6
_BINS = 10


class Followed(NamedTuple):
    """A variable, the share of a feature that it explains, their correlation, and its range where the feature is on."""

    variable: str
    explained: float
    correlation: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Splice:
    """A bench with each reconstruction in the place of the site."""

    bench: Bench
    readings: Mapping[str, Reading]

    def change(self, method: str, alpha: float = stats.ALPHA) -> Estimate:
        return self.bench.estimate(self.bench.change(self.readings[method]), alpha)

    def survives(self, method: str, alpha: float = stats.ALPHA) -> Estimate | None:
        """1 is the intact model, and 0 one whose site is held at its mean. None if that makes no sure difference."""
        whole, lost = (self.bench.change(self.readings[one]) for one in (MEAN, method))
        if self.change(MEAN).verdict(0.0) is not Verdict.ESTABLISHED or not whole.ndim:
            return None
        sign = np.sign(whole.sum())
        return stats.grouped_ratio(sign * lost, sign * whole, self.bench.groups, alpha).mapped(-1, 1)


@dataclass(frozen=True, eq=False)
class _Amount:
    autoencoder: Autoencoder
    feature: int

    def __call__(self, values: Tensor) -> Tensor:
        return self.autoencoder.encode(values)[..., self.feature, None]


@dataclass(frozen=True, eq=False, repr=False)
class SparseFeatures(Result):
    """Features are numbered from the strongest. All figures but `dead` are from held-out rows.

    Attributes:
        dead: Which features never fire on the rows that they were fitted to.
        amounts: Each feature in each held-out row.
        errors: By method, each row's squared error.
        sparsity: The comparison with surrogate rows that have no preferred directions.
        states, variables: The frames of the rows, and some variables there.
    """

    autoencoder: Autoencoder
    origin: Site
    name: str
    dead: Array
    amounts: Array
    errors: Mapping[str, Array]
    sparsity: SparsityTest
    groups: Array
    rows: Array
    noun: str
    states: States | None
    variables: Mapping[str, Array]
    splices: Sequence[Splice]
    failed: Claim | None
    alpha: float

    @property
    def directions(self) -> Array:
        """Unit rows `[features, width]`."""
        return self.autoencoder.directions

    def encode(self, activations: Any) -> Array:
        """Each feature's amount in activations `[..., width]`."""
        values, width = arrays.to_host(activations).astype(np.float64), self.directions.shape[1]
        if values.shape[-1:] != (width,):
            raise InputError(f"encode takes activations of shape [..., {width}], not {list(values.shape)}.")
        return np.asarray(self.autoencoder.encode(values))

    def _require(self, feature: int) -> None:
        if not 0 <= feature < len(self.directions):
            raise InputError(f"There is no feature {feature}. They are 0 to {len(self.directions) - 1}.")

    def site(self, feature: int) -> Site:
        """For `ablate`, `patch` or `steer`. An edit changes this feature's amount, and leaves the rest as it is."""
        self._require(feature)
        return along(self.origin, self.directions[feature], f"feature {feature}", _Amount(self.autoencoder, feature))

    def _explained(self, method: str) -> Estimate:
        return stats.grouped_ratio(self.errors[method], self.errors[MEAN], self.groups).mapped(-1, 1)

    @property
    def variance_explained(self) -> Estimate:
        return self._explained(FEATURES)

    @cached_property
    def _shares(self) -> dict[str, Array]:
        """By variable, the share of each feature that it explains through any curve. 0 unless that is sure.

        Frames of one episode are alike, so each episode is predicted from the others.
        """
        groups, found = np.unique(self.groups, return_inverse=True)[1], {}
        centred = (self.amounts - self.amounts.mean(0)).astype(np.float64)
        count, total = groups.max() + 1, (centred**2).sum(0) + 1e-30
        own = np.array([(centred[groups == group] ** 2).sum(0) for group in range(count)])
        for name, values in self.variables.items():
            bins = np.searchsorted(np.unique(np.quantile(values, np.linspace(0, 1, _BINS + 1)[1:-1])), values)
            cells = sparse.csr_array(
                (np.ones(len(bins)), (groups * _BINS + bins, np.arange(len(bins)))), (count * _BINS, len(bins))
            )
            sums, sizes = (cells @ centred).reshape(count, _BINS, -1), cells.sum(1).reshape(count, _BINS, 1)
            guesses = (sums.sum(0) - sums) / np.maximum(sizes.sum(0) - sizes, 1)
            gains = (2 * guesses * sums - sizes * guesses**2).sum(1)
            # Each episode counts alike, or the few in which a feature is large would make up the whole test.
            merits = gains / (2 * own - gains + 1e-30)
            sure = merits.mean(0) * np.sqrt(count - 1) > thresholds.SURELY_FOLLOWS * merits.std(0)
            found[name] = np.where(sure, gains.sum(0) / total, 0.0)
        return found

    def follows(self, feature: int) -> list[Followed]:
        """The variables that explain a fifth of a feature or more, the best first."""
        self._require(feature)
        amounts, found = self.amounts[:, feature], []
        for name, values in self.variables.items():
            if (share := float(self._shares[name][feature])) > thresholds.FOLLOWS_A_VARIABLE:
                low, high = np.quantile(values[amounts > 0], [0.1, 0.9]).tolist()
                found.append(Followed(name, share, float(np.corrcoef(values, amounts)[0, 1]), low, high))
        return sorted(found, key=lambda one: -one.explained)

    def following(self, variable: str) -> list[int]:
        """The features that follow a variable, the closest first."""
        if variable not in self._shares:
            raise InputError(f"There is no variable {variable!r}. Choose from {list(self._shares)[:30]}.")
        shares = self._shares[variable]
        return [int(feature) for feature in np.argsort(-shares) if shares[feature] > thresholds.FOLLOWS_A_VARIABLE]

    def strongest(self, feature: int, count: int = _FRAMES) -> Array:
        """The held-out rows in which a feature is largest, no two from one episode or input."""
        self._require(feature)
        ranked = np.argsort(-self.amounts[:, feature])[: np.count_nonzero(self.amounts[:, feature])]
        return np.asarray(ranked[np.sort(np.unique(self.rows[ranked], return_index=True)[1])[:count]])

    def _where(self, row: int) -> str:
        if self.states is None:
            return f"row {self.rows[row]}"
        data, frame = self.states.episodes, self.states.frames[row]
        return f"{data[data.frame_episode[frame]].name}:{data.frame_step[frame]}"

    def _table(self, features: Sequence[int]) -> Table:
        rows = []
        for feature in features:
            words = [
                f"{one.variable} from {one.low:.2g} to {one.high:.2g} ({one.explained:.0%})"
                for one in self.follows(feature)
            ]
            where = ", ".join(map(self._where, self.strongest(feature, 3)))
            rows.append((feature, float(np.mean(self.amounts[:, feature] > 0)), "; ".join(words[:2]) or "-", where))
        header = (
            "feature",
            "share of rows",
            "fires at (share explained)",
            "strongest at (episode:step)" if self.states else "strongest at",
        )
        return Table("Features", header, rows)

    def table(self) -> Table:
        return self._table(np.flatnonzero(~self.dead).tolist())

    @cached_property
    def _shown(self) -> list[int]:
        """The closest follower of each variable, and then the strongest."""
        followers = [feature for name in self.variables for feature in self.following(name)[:1]]
        return list(dict.fromkeys([*followers[: _SHOWN // 2], *np.flatnonzero(~self.dead).tolist()]))[:_SHOWN]

    def frames(self, features: Sequence[int]) -> list[Filmstrip]:
        """Each feature's strongest frames, if the observations are pictures."""
        if self.states is None:
            return []
        data, strips = self.states.episodes, []
        rows = {feature: self.states.frames[self.strongest(feature)] for feature in features}
        rows = {feature: frames for feature, frames in rows.items() if len(frames)}
        for camera in cameras_of(data) if rows else ():
            pictures = nests.named_leaves(data.observations)[camera.path]
            count = min(map(len, rows.values()))
            shown = {f"feature {feature}": np.asarray(pictures[frames[:count]]) for feature, frames in rows.items()}
            strips.append(filmstrip("Each feature's strongest frames", 1 + np.arange(count), shown, camera))
        return strips

    def section(self) -> Section:
        header, rows = ["reconstruction", "variance explained"], list[Any]()
        for splice in self.splices:
            header += [f"change in {splice.bench.unit}", "share that survives"]
        for method in (FEATURES, PCA, MEAN):
            figures = [figure for one in self.splices for figure in (one.change(method), one.survives(method))]
            rows.append((method, self._explained(method), *figures))
        tables = [Table(f"In the place of {self.name}", header, rows), self._table(self._shown)]
        rates = np.sort((self.amounts > 0).mean(0))[::-1]
        series = [Series("rate", np.arange(len(rates)), rates, role="main")]
        charts = [
            Chart("How often each feature fires", "line", "features, the commonest first", "share of rows", series)
        ]
        tuning = [self._tuning(feature, one.variable) for feature in self._shown for one in self.follows(feature)[:2]]
        if tuning:
            charts.insert(
                0, Chart("A feature against its variable", "line", "variable", "mean amount", tuning, ("Feature",))
            )
        k = self.autoencoder.k
        text = f"{len(self.dead)} features, {k} at a time; {self.dead.sum()} are dead. PCA has {k} components."
        if self.sparsity.frame_name:
            text += f" The features were fitted to {self.sparsity.frame_name} units, which reveal more structure."
        claims = [self.failed] if self.failed else list(self._claims())
        return Section("Sparse features", text, tables, charts, claims, self.frames(self._shown))

    def _tuning(self, feature: int, variable: str) -> Series:
        parts = np.array_split(np.argsort(self.variables[variable]), 2 * _BINS)
        x, y = (
            [values[part].mean() for part in parts] for values in (self.variables[variable], self.amounts[:, feature])
        )
        return Series("amount", x, y, view=(f"{feature}, against {variable}",), role="main")

    def _claims(self) -> Iterator[Claim]:
        alpha = self.alpha / (1 + len(self.splices))
        yield self._build_sparsity_claim()
        yield from (self._survival(splice, alpha) for splice in self.splices)
        for name in sorted(self.variables, key=lambda name: -self._shares[name].max())[:3]:
            if features := self.following(name):
                summary = f"{name} explains {self._shares[name][features[0]]:.0%} of feature {features[0]}"
                others = f", and a fifth or more of {len(features) - 1} others." if len(features) > 1 else "."
                yield Claim("follows", Verdict.ESTABLISHED, summary + others)
        yield untested("feature-used", None, "the model uses a given feature", "Ablate or steer result.site(feature).")
        yield untested("unique", None, "another seed would find the same features")

    def _build_sparsity_claim(self) -> Claim:
        test, question = self.sparsity, f"{self.name} has sparse structure"
        claim = judged(
            "sparse", None, test.gain, thresholds.SPARSER, "less error",
            yes=f"The features fit {self.name} better than they fit random rotations of it with the same covariance.",
            no=f"The features fit random rotations of {self.name} as well, so there is no sparse structure that "
            f"{len(self.dead)} features, {self.autoencoder.k} at a time, can capture.",
            question=question, units=f"held-out {self.noun}",
        )  # fmt: skip
        if test.is_confounded_by_drift:
            needs = (
                "The rows drift slowly, and features from the start of the sequence show no sure gain at its end, as "
                "in a random walk. Give many independent trajectories, and shuffle any that are sorted."
            )
        elif claim.verdict is not test.verdict:
            needs = "A random rotation of the held-out rows fits as well. Give more independent trajectories."
        else:
            return claim
        return replace(claim, verdict=Verdict.INCONCLUSIVE, summary=undecided(question), needs=needs)

    def _survival(self, splice: Splice, alpha: float) -> Claim:
        unit = splice.bench.unit.removesuffix(" error")
        question = f"the features keep what the {unit} needs"
        if (share := splice.survives(FEATURES, alpha)) is None:
            return untested(
                "splice", None, question, f"Holding all of {self.name} at its mean makes no sure difference."
            )
        return judged(
            "splice", None, share.mapped(-1, 1), thresholds.SURVIVES, "of it is lost",
            yes=f"The features lose part of what the {unit} needs.",
            no=f"The {unit} survives splicing the features in.",
            question=question, units=splice.bench.noun,
        )  # fmt: skip
