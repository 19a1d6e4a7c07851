"""The generators that an environment draws its luck from, wherever it keeps them, and giving them new seeds."""

import copy
import functools
import random
import sys
import types
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import gymnasium as gym
import numpy as np

from worldprobe.adapters.discovery import reachable
from worldprobe.core.global_generators import seed_globals

_DEEPEST = 8
_LONGEST_CONTAINER = 256
"""A longer list holds data. A list of generators has one for each sensor or object."""
_NO_LUCK = (
    str,
    bytes,
    int,
    float,
    type(None),
    np.ndarray,
    np.generic,
    type,
    types.ModuleType,
    gym.envs.registration.EnvSpec,
)
_OWN_STREAMS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_EMULATOR_DRAWS = 256


class SharedLuck:
    """The generators that all instances draw from: the global ones, and those of the user's modules and classes."""

    def __init__(self, code: list[Any]) -> None:
        self._own = [item for item in reachable(code) if _is_generator(item)]
        self._saved = copy.deepcopy(self._own)

    def seed(self, key: int) -> None:
        seed_globals(key)
        for number, source in enumerate(self._own):
            _restart(source, key, number)

    def restore(self) -> None:
        for source, saved in zip(self._own, self._saved, strict=True):
            if isinstance(source, np.random.Generator | np.random.BitGenerator):
                _bits(source).state = _bits(saved).state
            elif isinstance(source, random.Random):
                source.setstate(saved.getstate())
            else:
                source.set_state(saved.get_state())


def _bits(source: Any) -> Any:
    return getattr(source, "bit_generator", source)


def _is_generator(value: Any) -> bool:
    torch = sys.modules.get("torch")
    own = isinstance(value, _OWN_STREAMS) and not isinstance(value, random.SystemRandom)
    return own or bool(torch and isinstance(value, torch.Generator))


def _is_jax_key(name: object, value: Any) -> bool:
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(value, jax.Array):
        return False
    named = any(word in str(name).lower() for word in ("key", "rng"))
    return "key" in str(value.dtype) or (named and value.shape == (2,) and value.dtype == np.uint32)


def _contents(item: Any) -> Any:
    """A dict or list of what the item holds, in which a JAX key can be replaced."""
    if isinstance(item, dict | list | tuple):
        return item if len(item) <= _LONGEST_CONTAINER else ()
    if (torch := sys.modules.get("torch")) and isinstance(item, torch.nn.Module):
        # A module's dicts and sets are its parameter and hook registries.
        attributes = (value for module in item.modules() for value in vars(module).values())
        return [value for value in attributes if not isinstance(value, dict | set | torch.Tensor)]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, types.FunctionType):
        return [cell.cell_contents for cell in item.__closure__ or () if cell != types.CellType()]
    if isinstance(item, types.MethodType | types.BuiltinMethodType):
        return [item.__self__]
    if slots := [name for name in getattr(type(item), "__slots__", ()) if hasattr(item, name)]:
        return [getattr(item, name) for name in slots] + [getattr(item, "__dict__", ())]
    return getattr(item, "__dict__", ())


def _sources(item: Any, seen: set[int], depth: int) -> Iterator[tuple[Any, Any, Any]]:
    """Each generator, with the container that holds it and its place there."""
    contents = _contents(item)
    for place, value in list(contents.items() if hasattr(contents, "items") else enumerate(contents)):
        if isinstance(value, _NO_LUCK) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, gym.Space):
            _ = value.np_random  # a space makes its generator when first asked, and would make it unseeded
        if _is_generator(value) or _is_jax_key(place, value):
            yield contents, place, value
        elif depth < _DEEPEST:
            # Wrappers may be stacked to any height.
            yield from _sources(value, seen, depth + (not isinstance(value, gym.Env)))


@lru_cache(maxsize=256)
def _fresh_state(kind: Any, seed: int, number: int) -> Any:
    return kind([seed, number]).state


def _key(seed: int, number: int) -> int:
    return int(np.random.SeedSequence([seed, number]).generate_state(1)[0] >> 1)


def _restart(source: Any, seed: int, number: int) -> None:
    if isinstance(source, np.random.Generator | np.random.BitGenerator):
        _bits(source).state = _fresh_state(_bits(source).__class__, seed, number)
    elif isinstance(source, np.random.RandomState | random.Random):
        source.seed(_key(seed, number))
    else:
        source.manual_seed(_key(seed, number))


def reseed(env: Any, seed: int) -> None:
    """Restart each of the environment's generators on a stream of its own."""
    for number, (holder, place, source) in enumerate(_sources(env, {id(env)}, 0)):
        if _is_generator(source):
            _restart(source, seed, number)
        elif isinstance(holder, dict | list):
            draw = sys.modules["jax"].random
            holder[place] = (draw.key if "key" in str(source.dtype) else draw.PRNGKey)(_key(seed, number))


def emulator_of(env: Any) -> Any:
    """The Arcade Learning Environment behind an Atari game, or None."""
    ale_py, emulator = sys.modules.get("ale_py"), vars(env.unwrapped).get("ale")
    return emulator if ale_py and isinstance(emulator, ale_py.ALEInterface) else None


class EmulatorLuck:
    """Sticky actions are drawn inside the emulator, which can be reseeded only by loading its game again.

    So its generator is taken from one of many states of a game that no episode plays.
    """

    def __init__(self, spare: Any) -> None:
        spare.reset(seed=2**31 - 1)
        emulator, self._donors = emulator_of(spare), []
        for _ in range(_EMULATOR_DRAWS):
            self._donors.append(emulator.cloneState(include_rng=True))
            emulator.act(emulator.getMinimalActionSet()[0])
            if emulator.game_over():
                emulator.reset_game()

    def reseed(self, env: Any, seed: int) -> None:
        emulator = emulator_of(env)
        game = emulator.cloneState(include_rng=False)
        emulator.restoreState(self._donors[seed % len(self._donors)])
        emulator.restoreState(game)
