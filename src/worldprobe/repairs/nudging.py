"""Changing a latent by way of the observation that it stands for."""

from collections.abc import Callable
from typing import Any

from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Tensor
from worldprobe.core.errors import InputError
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest


def _decoded(model: WorldModel) -> Callable[..., Nest]:
    if not model.has("decode"):
        raise InputError("This fix reads observations from the latent, so it needs WorldModel(decode=...).")
    return model.part("decode")


def changed(seen: Nest, change: Callable[[Tensor], Tensor]) -> Nest:
    """An observation after a change of its flat form."""
    leaves = nests.leaves(seen)
    return nests.with_leaves(
        seen, list(map(arrays.cast, nests.apart(change(nests.side_by_side(leaves)), leaves), leaves))
    )


def reader(model: WorldModel) -> Callable[[Nest, Any], Tensor]:
    """`(latent, rng) -> [B, channels]`: the flat observation that a latent stands for, on its device."""
    decode = _decoded(model)
    return lambda latent, rng: nests.side_by_side(nests.leaves(decode(latent, rng=rng)))


def nudger(model: WorldModel) -> Callable[[Nest, Callable[[Tensor], Tensor], Any], Nest]:
    """`(latent, change, rng) -> latent`, where `change` works on the flat observation.

    The latent moves as far as an encoding does, so whatever else it holds, such as a memory, is kept.
    An encoder that samples would add its noise.
    """
    decode, observe = _decoded(model), model.part("observe")

    def moved(leaf: Tensor, new: Tensor, old: Tensor) -> Tensor:
        return arrays.cast(leaf + new - old, leaf) if arrays.is_float(leaf) else leaf

    def nudge(latent: Nest, change: Callable[[Tensor], Tensor], rng: Any) -> Nest:
        seen = decode(latent, rng=rng)
        if model.observe is None and model.decode is None:
            return changed(seen, change)
        return nests.apply(moved, latent, *(observe(None, None, one, rng=rng) for one in (changed(seen, change), seen)))

    return nudge


def reward_reading(model: WorldModel, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """The parts of a model whose reward alone sees the flat observation changed."""
    reward, nudge = model.part("reward"), nudger(model)

    def paid(latent: Nest, action: Tensor, following: Nest, rng: Any = None) -> Tensor:
        return reward(nudge(latent, change, rng), action, nudge(following, change, rng), rng=rng)

    return {"reward": paid}
