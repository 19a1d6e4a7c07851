"""A small NumPy network with its optimiser: the nonlinear yardstick that user models are held against."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from worldprobe.core import arrays
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.deadlines import stop_if_late


def activations(weights: Sequence[Tensor], inputs: Tensor) -> list[Tensor]:
    layers = [inputs]
    for index in range(0, len(weights), 2):
        layer = layers[-1] @ weights[index]
        layer += weights[index + 1]
        layers.append(arrays.namespace(layer).tanh(layer) if index + 2 < len(weights) else layer)
    return layers


class Network:
    """A float32 perceptron with tanh hidden layers."""

    def __init__(self, weights: Sequence[Array]) -> None:
        """`weights` alternates matrices and biases."""
        self.weights = list(weights)

    @staticmethod
    def random(sizes: Sequence[int], rng: np.random.Generator, last_gain: float = 1.0) -> "Network":
        weights = []
        for before, after in itertools.pairwise(sizes):
            weights += [rng.normal(0, 1 / math.sqrt(before), (before, after)), rng.normal(0, 0.3, after)]
        weights[-2:] = [last_gain * weights[-2], 0 * weights[-1]]
        return Network([weight.astype(np.float32) for weight in weights])

    def __call__(self, inputs: Array) -> Array:
        return self.activations(inputs)[-1]

    def activations(self, inputs: Array) -> list[Array]:
        """The input, each hidden layer and the output."""
        return activations(self.weights, inputs.astype(np.float32, copy=False))

    def backward(self, layers: list[Array], slope: Array, gradients: Sequence[Array]) -> Array:
        """Add to `gradients` the effect of `slope` at the output, and return the slope at the input."""
        return self.accumulate(layers, slope, gradients) @ self.weights[0].T

    def accumulate(self, layers: list[Array], slope: Array, gradients: Sequence[Array]) -> Array:
        """`backward`, up to the slope at the first layer's sums."""
        for index in reversed(range(len(layers) - 1)):
            np.add(gradients[2 * index], layers[index].T @ slope, out=gradients[2 * index])
            np.add(gradients[2 * index + 1], slope.sum(0), out=gradients[2 * index + 1])
            if index:
                slope = slope @ self.weights[2 * index].T
                slope *= 1 - layers[index] * layers[index]
        return slope


class Adam:
    """Adam with a cosine schedule. It moves the networks' weights into one vector, to update them at once."""

    def __init__(self, networks: Sequence[Network], steps: int, rate: float) -> None:
        self._steps, self._rate, self._taken = steps, rate, 0
        self._values = np.concatenate([weight.ravel() for network in networks for weight in network.weights])
        self._slope, self._first, self._second = (np.zeros_like(self._values) for _ in range(3))
        self.gradients: dict[Network, list[Array]] = {}
        start = 0
        for network in networks:
            self.gradients[network] = []
            for index, weight in enumerate(network.weights):
                place = slice(start, start := start + weight.size)
                network.weights[index] = self._values[place].reshape(weight.shape)
                self.gradients[network].append(self._slope[place].reshape(weight.shape))

    def step(self) -> None:
        """Apply the accumulated gradients and clear them."""
        stop_if_late()
        self._taken += 1
        self._first += 0.1 * (self._slope - self._first)
        self._second += 0.01 * (self._slope * self._slope - self._second)
        schedule = 0.5 + 0.5 * math.cos(math.pi * self._taken / (self._steps + 1))
        rate = self._rate * schedule * math.sqrt(1 - 0.99**self._taken) / (1 - 0.9**self._taken)
        self._values -= rate * self._first / (np.sqrt(self._second) + 1e-8)
        self._slope[:] = 0
