"""Handing arrays and random numbers to NumPy, torch and JAX models."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np

from worldprobe.adapters import subnormals
from worldprobe.adapters.discovery import reachable, torch_modules
from worldprobe.core import arrays
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.errors import optional
from worldprobe.core.global_generators import globals_restored, seed_globals
from worldprobe.core.keeping import job_store
from worldprobe.core.randomness import keyed_generator

Differentiable = Callable[[Tensor], Tensor]
Traced = Callable[[list[Tensor]], list[Tensor]]
Pull = Callable[[Mapping[int, Array], Sequence[int]], list[Array]]
"""From directions for some outputs, by their place, to the gradients by some inputs."""
CHUNK_NUMBERS = 2**22
"""The most numbers that a call on the host is given."""
_USUAL_LAYER = 2048
_BYTES_PER_NUMBER = 256
"""Room for 16 layers in single precision, in a quarter of the memory."""
_ALIGNMENT = 8


@cache
def _keep_freed_memory() -> None:
    """Stop glibc from handing each temporary array back to the system, only to fault its pages in again.

    It keeps up to twice the largest block that was ever freed, counting blocks under 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


def _mixed(words: Tensor) -> Tensor:
    """32-bit words, each with its bits spread over all of it, by MurmurHash3's finaliser."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ (words >> shift)) * np.uint32(factor)
    return words ^ (words >> 16)


def _stream(number: int) -> Any:
    return np.uint32(number * 0x9E3779B9 % 2**32)


class Backend:
    """NumPy, and the base of the others."""

    cached_rows = 4096
    """Rows per call of a model on a CPU. More would spill its layers out of the cache."""
    memory: int | None = None
    """The bytes of the accelerator that the model is on, if it is on one."""

    def __init__(self, functions: Sequence[Any], device: Any, dtype: Any = None) -> None:
        self.functions, self._store = functions, job_store()

    def _once(self, name: str, find: Callable[[], Any]) -> Any:
        """Looking through all that the functions reach takes longer than many calls of a small model."""
        return self._store.get((name, *self.functions), find)

    @property
    def _modules(self) -> list[Any]:
        return self._once("own modules", lambda: torch_modules(self.functions))

    def most_rows(self, width: int) -> int:
        """Rows per call, for latents of `width` numbers. It goes by all the memory, so that results repeat."""
        if self.memory is None:
            return max(1, min(self.cached_rows, CHUNK_NUMBERS // max(width, 1)))
        return max(1, self.memory // (_BYTES_PER_NUMBER * (width + _USUAL_LAYER)))

    def put_together(self, parts: Sequence[Array]) -> list[Tensor]:
        """Several arrays, in one transfer."""
        return list(parts)

    def fetch_together(self, parts: Sequence[Tensor]) -> list[Array]:
        return list(map(arrays.to_host, parts))

    def draw(self, normal: bool, seeds: Tensor, number: int, shape: tuple[int, ...]) -> Tensor:
        """The `number`th draw from each seed's stream, `[seeds, *shape]`, made on the device."""
        raise NotImplementedError

    def owns(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def put(self, values: Array) -> Tensor:
        return values

    def as_input(self, values: Tensor) -> Tensor:
        """An array that is on the device, in the precision and layout that the model takes."""
        return np.ascontiguousarray(values)

    def seed(self, key: int) -> None:
        """Restart `rng()` and the global generators that a model may draw from."""
        self._key, self._generator = key, None
        seed_globals(key)

    def resume(self, generator: Any) -> None:
        """Go on from a generator made elsewhere."""
        self._generator = generator

    def rng(self) -> Any:
        """What a stochastic function gets as `rng`."""
        if self._generator is None:
            self._generator = self._new_generator()
        return self._generator

    def _new_generator(self) -> Any:
        return keyed_generator(self._key)

    def keeps_nothing(self, call: Callable[[], object]) -> bool:
        """Whether a call leaves every array that the model holds as it was. If not, it would keep our graph."""

        def held() -> list[tuple[Tensor, int]]:
            found = filter(arrays.is_tensor, reachable(self.functions))
            return [(item, 0 if not arrays.is_torch(item) or item.is_inference() else item._version) for item in found]

        before = held()
        call()
        return [(id(item), writes) for item, writes in held()] == [(id(item), writes) for item, writes in before]

    def pulled_back(self, function: Differentiable, at: Array, directions: Sequence[Array]) -> Array | None:
        """For each direction, the gradient of `(function(at) * direction).sum()`. None if there is none to be had."""
        try:
            return np.stack([arrays.to_host(found) for found in self._pulled_back(function, at, directions)])
        except Exception:  # the user's code may leave the library, or write in place, and fail in any way
            return None

    def _pulled_back(self, function: Differentiable, at: Array, directions: Sequence[Array]) -> list[Tensor]:
        raise NotImplementedError

    def linearised(self, function: Traced, at: Sequence[Array]) -> tuple[list[Array], Pull]:
        """A function's outputs, and the means to pull any directions back through it. It may raise anything."""
        raise NotImplementedError("a NumPy model has no gradients")

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Run the model without gradients or warnings, then restore its buffers and the global generators."""
        _keep_freed_memory()
        with ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))
            stack.enter_context(globals_restored())
            stack.enter_context(subnormals.flushed())
            if torch := sys.modules.get("torch"):
                stack.enter_context(torch.no_grad())
                # The fused attention path skips hooks and hands them nested tensors.
                stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
                torch.backends.mha.set_fastpath_enabled(False)
                for module in self._modules:
                    for name, buffer in module.named_buffers(recurse=False):
                        stack.callback(_restore, module, name, buffer, buffer.clone())
                    if getattr(module, "max_norm", None) and isinstance(module, torch.nn.Embedding):
                        # Such a layer shrinks its own weights as it is called.
                        stack.callback(_restore, module, "weight", module.weight, module.weight.clone())
            self.seed(0)
            yield


def _restore(module: Any, name: str, buffer: Any, saved: Any) -> None:
    if getattr(module, name) is not buffer:
        setattr(module, name, buffer)
    if not buffer.equal(saved):
        buffer.copy_(saved)


@contextmanager
def _letting_go(modules: Sequence[Any]) -> Iterator[None]:
    """Afterwards no module holds on to a graph that was built in the block, as a running mean would."""

    def attached() -> Iterator[tuple[dict[str, Any], str]]:
        for store in (store for module in modules for store in (vars(module), module._buffers)):
            yield from ((store, name) for name, item in store.items() if arrays.is_torch(item) and item.grad_fn)

    theirs = [store[name] for store, name in attached()]
    try:
        yield
    finally:
        for store, name in list(attached()):
            if not any(store[name] is tensor for tensor in theirs):
                store[name] = store[name].detach() if store[name]._is_view() else store[name].detach_()


class TorchBackend(Backend):
    def __init__(self, functions: Sequence[Any], device: Any, dtype: Any = None) -> None:
        super().__init__(functions, device, dtype)
        self.torch = optional("torch", "torch")
        weight = self._once("first weight", self._first_weight)
        self.device, self.dtype = self.torch.device(device or weight.device), dtype or weight.dtype
        if self.device.type == "cuda":
            self.memory = self.torch.cuda.get_device_properties(self.device).total_memory
        elif self.device.type == "mps":
            self.memory = self.torch.mps.recommended_max_memory()
        self._drawing = self.torch.Generator(self.device)

    def _first_weight(self) -> Tensor:
        """A tensor like the ones that inputs first meet. The functions may also reach data, in any precision."""
        tensors = [item for item in reachable(self.functions) if arrays.is_torch(item) and item.is_floating_point()]
        tensors = [tensor for tensor in tensors if not tensor.is_meta]
        learned = [tensor for tensor in tensors if isinstance(tensor, self.torch.nn.Parameter) or tensor.requires_grad]
        # Normalisation layers keep their vectors in single precision, whatever the layers around them have.
        layers = [tensor for tensor in learned if tensor.ndim > 1]
        usual = [tensor for tensor in tensors if tensor.dtype == self.torch.get_default_dtype() and tensor.numel() > 1]
        if layers or learned:
            return (layers or learned)[0]
        return max(usual or tensors, key=lambda tensor: tensor.numel(), default=self.torch.zeros(()))

    def owns(self, value: Any) -> bool:
        return arrays.is_torch(value)

    def put(self, values: Array) -> Tensor:
        if arrays.is_torch(values):
            return values
        dtype = self.dtype if values.dtype.kind == "f" else None
        return self.torch.tensor(np.ascontiguousarray(values), dtype=dtype, device=self.device)

    def as_input(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).contiguous() if values.is_floating_point() else values.contiguous()

    def put_together(self, parts: Sequence[Array]) -> list[Tensor]:
        tensors = [self.as_input(self.torch.from_numpy(np.array(part, order="C"))) for part in parts]
        return self._moved(tensors, lambda buffer: buffer.to(self.device))

    def fetch_together(self, parts: Sequence[Tensor]) -> list[Array]:
        return [tensor.numpy() for tensor in self._moved(parts, lambda buffer: buffer.cpu())]

    def _moved(self, tensors: Sequence[Tensor], move: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Tensors of any types, by way of one buffer of bytes."""
        pieces = [tensor.flatten().contiguous().view(self.torch.uint8) for tensor in tensors]
        padded = [self.torch.nn.functional.pad(piece, (0, -len(piece) % _ALIGNMENT)) for piece in pieces]
        moved = move(self.torch.cat(padded)).split([len(piece) for piece in padded])
        return [
            there[: len(piece)].view(tensor.dtype).reshape(tensor.shape)
            for there, piece, tensor in zip(moved, pieces, tensors, strict=True)
        ]

    def draw(self, normal: bool, seeds: Array, number: int, shape: tuple[int, ...]) -> Tensor:
        dtype = self.torch.promote_types(self.dtype, self.torch.float32)
        values = self.torch.empty((len(seeds), *shape), dtype=dtype, device=self.device)
        for row, seed in zip(values, _mixed(seeds + _stream(number)).tolist(), strict=True):
            self._drawing.manual_seed(seed)
            (row.normal_ if normal else row.uniform_)(generator=self._drawing)
        return values

    def _pulled_back(self, function: Differentiable, at: Array, directions: Sequence[Array]) -> list[Tensor]:
        inputs = self.put(at).requires_grad_()
        with self.torch.enable_grad(), _letting_go(self._modules):
            output = function(inputs)
            # Unlike backward, this leaves the gradients of the user's weights alone.
            # Given the directions themselves, it would import SymPy to compare their shapes.
            totals = ((output * arrays.like(direction, output)).sum() for direction in directions)
            return [self.torch.autograd.grad(total, inputs, retain_graph=True)[0] for total in totals]

    def linearised(self, function: Traced, at: Sequence[Array]) -> tuple[list[Array], Pull]:
        inputs = [self.put(values).requires_grad_() for values in at]
        with self.torch.enable_grad(), _letting_go(self._modules):
            outputs = function(inputs)

        def pull(directions: Mapping[int, Array], wanted: Sequence[int]) -> list[Array]:
            with self.torch.enable_grad():
                total = sum((outputs[i] * arrays.like(way, outputs[i])).sum() for i, way in directions.items())
            chosen = [inputs[index] for index in wanted]
            found = self.torch.autograd.grad(total, chosen, retain_graph=True, materialize_grads=True)
            return list(map(arrays.to_host, found))

        return list(map(arrays.to_host, outputs)), pull

    def _new_generator(self) -> Any:
        # Another part of the key than the global generator's, or the two would draw the same numbers.
        return self.torch.Generator(self.device).manual_seed(self._key >> 65)


@cache
def _jax_draw() -> Callable[..., Tensor]:
    """Numbers hashed from a counter. On a CPU, JAX's own generator costs ten times what a small model does."""
    jax = sys.modules["jax"]

    def draw(normal: bool, seeds: Tensor, shape: tuple[int, ...]) -> Tensor:
        places = _mixed(jax.numpy.arange(math.prod(shape), dtype=np.uint32))
        bits = _mixed(_mixed(seeds)[:, None] ^ places) >> 9
        uniform = ((bits.astype(float) + 0.5) / 2**23).reshape(len(seeds), *shape)
        return math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1) if normal else uniform

    return jax.jit(draw, static_argnums=(0, 2))


class JaxBackend(Backend):
    cached_rows = 2**15  # each call costs more than in NumPy, and compiled code keeps no layers

    def __init__(self, functions: Sequence[Any], device: Any, dtype: Any = None) -> None:
        super().__init__(functions, device, dtype)
        self.jax, self.device = optional("jax", "jax"), device
        self.memory = ((device or self.jax.devices()[0]).memory_stats() or {}).get("bytes_limit")

    def as_input(self, values: Tensor) -> Tensor:
        return values

    def put_together(self, parts: Sequence[Array]) -> list[Tensor]:
        return self.jax.device_put(list(parts), self.device)

    def draw(self, normal: bool, seeds: Tensor, number: int, shape: tuple[int, ...]) -> Tensor:
        return _jax_draw()(normal, seeds + _stream(number), shape)

    def owns(self, value: Any) -> bool:
        return isinstance(value, self.jax.Array | np.ndarray)

    def put(self, values: Array) -> Tensor:
        return self.jax.device_put(values, self.device)

    def _pulled_back(self, function: Differentiable, at: Array, directions: Sequence[Array]) -> list[Tensor]:
        output, back = self.jax.vjp(function, self.put(at))
        return [back(arrays.like(direction, output))[0] for direction in directions]

    def linearised(self, function: Traced, at: Sequence[Array]) -> tuple[list[Array], Pull]:
        outputs, back = self.jax.vjp(function, list(map(self.put, at)))

        def pull(directions: Mapping[int, Array], wanted: Sequence[int]) -> list[Array]:
            ways = [arrays.like(directions.get(i, np.zeros(one.shape)), one) for i, one in enumerate(outputs)]
            (found,) = back(ways)
            return [arrays.to_host(found[index]) for index in wanted]

        return list(map(arrays.to_host, outputs)), pull

    def _new_generator(self) -> Any:
        return self.jax.random.key(self._key % 2**31)

    def rng(self) -> Any:
        self._generator, key = self.jax.random.split(super().rng())
        return key


BACKENDS: dict[str, type[Backend]] = {"numpy": Backend, "torch": TorchBackend, "jax": JaxBackend}
