"""Training small latent world models in NumPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import worldprobe as wp
from worldprobe.fitting.networks import Adam, Network

Array = NDArray[Any]


@dataclass(frozen=True)
class Recipe:
    latent: int = 8
    hidden: int = 48
    depth: int = 2
    recurrent: bool = False
    steps: int = 4000
    imagined: int = 3
    """Steps of imagination in the loss."""
    seed: int = 0
    blind: int | None = None
    """An observation channel that the encoder never sees."""


@dataclass(frozen=True, eq=False)
class Learned:
    """An encoder, a residual dynamics, a reward head, a decoder and, if episodes terminate, a termination head."""

    networks: dict[str, Network]
    scales: dict[str, Array]
    actions: wp.Actions
    recurrent: bool
    visible: Array

    def normal(self, name: str, values: Array) -> Array:
        return np.asarray((values - self.scales[f"{name}_mean"]) / self.scales[f"{name}_scale"], np.float32)

    def action(self, action: Array) -> Array:
        if self.actions.discrete:
            return (2 * np.eye(self.actions.choices, dtype=np.float32) - 1).take(action, axis=0)
        return self.normal("action", action)

    def observe(self, latent: Array | None, action: Array | None, observation: Array) -> Array:
        seen = self.normal("observation", observation) * self.visible
        if not self.recurrent:
            return self.networks["encoder"](seen)
        if latent is None or action is None:
            return self.networks["start"](seen)
        return self.networks["encoder"](np.concatenate([seen, latent, self.action(action)], axis=1))

    def predict(self, latent: Array, action: Array) -> Array:
        return np.asarray(latent + self.networks["dynamics"](np.concatenate([latent, self.action(action)], axis=1)))

    def reward(self, latent: Array, action: Array, following: Array) -> Array:
        normal = self.networks["reward"](np.concatenate([latent, self.action(action), following], axis=1))[:, 0]
        return np.asarray(normal * self.scales["reward_scale"] + self.scales["reward_mean"])

    def done(self, latent: Array) -> Array:
        return np.asarray(0.5 + 0.5 * np.tanh(self.networks["done"](latent)[:, 0] * 4))

    def decode(self, latent: Array) -> Array:
        return np.asarray(
            self.networks["decoder"](latent) * self.scales["observation_scale"] + self.scales["observation_mean"]
        )

    def model(self) -> wp.WorldModel:
        done = self.done if "done" in self.networks else None
        return wp.WorldModel(
            observe=self.observe, predict=self.predict, reward=self.reward, done=done, decode=self.decode
        )

    def arrays(self) -> dict[str, Array]:
        weights = {f"{name}_{i}": w for name, network in self.networks.items() for i, w in enumerate(network.weights)}
        return weights | self.scales


def _untrained(data: wp.Episodes, recipe: Recipe, rng: np.random.Generator) -> Learned:
    assert data.rewards is not None
    scales = {}
    for name, values in (("observation", data.observations), ("action", data.actions), ("reward", data.rewards)):
        scales[f"{name}_mean"] = np.asarray(values.mean(0), np.float32)
        scales[f"{name}_scale"] = np.asarray(np.where(values.std(0) > 1e-6, values.std(0), 1), np.float32)
    seen, acts = data.observations.shape[1], data.action_space.features(data.actions[:1]).shape[1]
    latent, hidden = recipe.latent, recipe.hidden
    sizes = {
        "encoder": [seen + (latent + acts) * recipe.recurrent, hidden, latent],
        "dynamics": [latent + acts, *[hidden] * recipe.depth, latent],
        "reward": [2 * latent + acts, hidden // 2, 1],
        "decoder": [latent, hidden, seen],
    }
    sizes |= {"start": [seen, hidden, latent]} if recipe.recurrent else {}
    sizes |= {"done": [latent, hidden // 2, 1]} if np.any(data.terminals) else {}
    networks = {name: Network.random(size, rng, 0.1 if name == "dynamics" else 1.0) for name, size in sizes.items()}
    return Learned(
        networks, scales, data.action_space, recipe.recurrent, (np.arange(seen) != recipe.blind).astype(np.float32)
    )


class _Lesson:
    """The gradient of the loss on windows of real steps: encode them all, and imagine the last few."""

    def __init__(self, model: Learned, data: wp.Episodes, recipe: Recipe, optimiser: Adam) -> None:
        assert data.rewards is not None
        self.model, self.data, self.optimiser = model, data, optimiser
        self.seen, self.acts = model.normal("observation", data.observations), model.action(data.actions)
        self.rewards = model.normal("reward", data.rewards)[:, None]
        self.lead, self.ahead = 4 * recipe.recurrent, recipe.imagined
        self.starts = np.flatnonzero(data.remaining >= self.lead + self.ahead)

    def _back(self, name: str, layers: list[Array], slope: Array) -> Array:
        network = self.model.networks[name]
        return network.backward(layers, slope, self.optimiser.gradients[network])

    def _fit(self, name: str, inputs: Array, targets: Array) -> Array:
        layers = self.model.networks[name].activations(inputs)
        output = 0.5 + 0.5 * np.tanh(4 * layers[-1]) if name == "done" else layers[-1]
        return self._back(name, layers, (output - targets).astype(np.float32))

    def _read(self, latent: Array, frames: Array, moves: Array) -> Array:
        slope = self._fit("decoder", latent, self.seen[frames])
        if "done" in self.model.networks:
            slope += 0.3 * self._fit("done", latent, np.asarray(self.data.terminals)[moves, None])
        return slope

    def learn(self, starts: Array, lead: int) -> None:
        networks, frames = self.model.networks, self.data.origin[starts]
        encoded: list[tuple[str, list[Array]]] = []
        for step in range(lead + self.ahead + 1):
            inputs, name = (
                self.seen[frames + step] * self.model.visible,
                "start" if self.model.recurrent and not step else "encoder",
            )
            if self.model.recurrent and step:
                inputs = np.hstack([inputs, encoded[-1][1][-1], self.acts[starts + step - 1]])
            encoded.append((name, networks[name].activations(inputs)))
        latents = [layers[-1] for _, layers in encoded]
        slopes = [1e-4 * latent for latent in latents]
        slopes[lead] += self._fit("decoder", latents[lead], self.seen[frames + lead])
        slopes[-1] += self._read(latents[-1], frames + len(latents) - 1, starts + len(latents) - 2)
        self._imagine(latents, slopes, starts, lead)
        for step, (name, layers) in reversed(list(enumerate(encoded))):
            slope = self._back(name, layers, slopes[step])
            if self.model.recurrent and step:
                slopes[step - 1] += slope[:, self.seen.shape[1] :][:, : latents[0].shape[1]]

    def _imagine(self, latents: list[Array], slopes: list[Array], starts: Array, lead: int) -> None:
        width, imagined, passes = latents[0].shape[1], [latents[lead]], []
        for step in range(lead, lead + self.ahead):
            passes.append(
                self.model.networks["dynamics"].activations(np.hstack([imagined[-1], self.acts[starts + step]]))
            )
            imagined.append(imagined[-1] + passes[-1][-1])
        slope = np.zeros_like(imagined[0])
        for depth in reversed(range(self.ahead)):
            moves, drift = starts + lead + depth, imagined[depth + 1] - latents[lead + depth + 1]
            scored = self._fit(
                "reward", np.hstack([imagined[depth], self.acts[moves], imagined[depth + 1]]), self.rewards[moves]
            )
            slope += drift + scored[:, -width:] + self._read(imagined[depth + 1], self.data.origin[moves] + 1, moves)
            slopes[lead + depth + 1] -= drift
            slope += self._back("dynamics", passes[depth], slope)[:, :width] + scored[:, :width]
        slopes[lead] += slope


def train(data: wp.Episodes, recipe: Recipe) -> Learned:
    rng = np.random.default_rng(recipe.seed)
    model = _untrained(data, recipe, rng)
    optimiser = Adam(list(model.networks.values()), recipe.steps, rate=0.006)
    lesson = _Lesson(model, data, recipe, optimiser)
    for _ in range(recipe.steps):
        lesson.learn(rng.choice(lesson.starts, 128), lesson.lead and int(rng.integers(1, lesson.lead + 1)))
        optimiser.step()
    return model
