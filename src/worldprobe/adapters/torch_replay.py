"""Skipping what every run of a torch model computes alike: layers before an edit, and positions that it misses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from worldprobe.core import arrays
from worldprobe.core.arrays import Tensor

_MOST_BYTES = 2**28
_LARGE_LAYER = 2**16
_MOST_CHANGED = 0.7
"""Of a sequence's positions. Beyond it, picking them out costs more than it saves."""


class _Call(NamedTuple):
    """`given` is kept only for a large layer that may treat each position of a sequence by itself."""

    given: Tensor | None
    output: Tensor


def _by_position(module: Any, arguments: tuple[Any, ...], output: Tensor) -> bool:
    weights = list(module.parameters())
    if len(arguments) != 1 or not arrays.is_torch(arguments[0]) or weights[0].numel() < _LARGE_LAYER:
        return False
    return bool(weights[0].ndim == 2 and output.ndim > 2 and arguments[0].shape[:-1] == output.shape[:-1])


def is_causal(modules: Sequence[Any]) -> bool:
    """Whether a sequence model says that no position depends on a later one, as Hugging Face's decoders do."""
    flags = [module.is_causal for module in modules if isinstance(getattr(module, "is_causal", None), bool)]
    return bool(flags) and all(flags)


def _patched_up(real: Callable[..., Any], given: Tensor, earlier: _Call, changed: Tensor) -> Tensor | None:
    """The earlier output, with the `changed` positions computed anew. None if that does not pay or work."""
    changed = changed.flatten().clone()
    if changed.float().mean() > _MOST_CHANGED:
        return None
    # One position that has not changed goes along, to show that the layer does not mix them.
    witness = changed.logical_not().nonzero()[-1]
    changed[witness] = True
    try:
        fresh = real(given.flatten(0, -2)[changed])
    except Exception:  # a layer of the user's own may insist on its usual shape
        return None
    output = earlier.output.flatten(0, -2).clone()
    if fresh.shape != (changed.sum(), output.shape[1]):
        return None
    kept = output[witness]
    output[changed] = fresh
    if (output[witness] - kept).abs().max() > 1e-4 * kept.abs().max():
        return None
    output[witness] = kept  # its rounding may differ, which would mark it as changed from here on
    return output.view(earlier.output.shape)


def _is_plain_layer(module: Any) -> bool:
    """Weights and nothing else. Whatever encloses it still runs, and so still fills its caches."""
    extras = [*module.children(), *module.buffers()]
    return not extras and "forward" not in vars(module) and any(weight.ndim > 1 for weight in module.parameters())


class Replay:
    """What layers put out in earlier runs on the same inputs, before anything was edited.

    Attributes:
        skipped: How many calls the latest run was spared.
    """

    def __init__(self, modules: Sequence[Any], only_prefixes: bool = False) -> None:
        """A position may equal the earlier run's and still depend on what differs. For gradients to be right, a causal
        model is spared `only_prefixes` that have not differed in any layer."""
        self._only_prefixes, self._reached = only_prefixes, dict[tuple[int, ...], Tensor]()
        self._tapes: list[tuple[Any, dict[int, _Call]]] = [(m, {}) for m in modules if _is_plain_layer(m)]
        self._room, self.skipped = _MOST_BYTES, 0

    @contextmanager
    def until(self, edited: Callable[[], bool]) -> Iterator[None]:
        """One run, whose layers are recorded or replayed while `edited()` is false, and then only in part."""
        self.skipped, self._reached = 0, {}
        with ExitStack() as stack:
            for module, tape in self._tapes:
                vars(module)["forward"] = self._forward(module, tape, edited)
                stack.callback(vars(module).pop, "forward")
            yield

    def _in_part(self, real: Callable[..., Any], given: Tensor, earlier: _Call) -> Tensor | None:
        if earlier.given is None or given.shape != earlier.given.shape:
            return None
        changed = (given != earlier.given).any(-1)
        if self._only_prefixes:
            shape = tuple(changed.shape)
            changed = self._reached[shape] = (changed.cumsum(1) > 0) | self._reached.get(shape, False)
        return _patched_up(real, given, earlier, changed)

    def _forward(self, module: Any, tape: dict[int, _Call], edited: Callable[[], bool]) -> Callable[..., Any]:
        real, call = module.forward, -1

        def forward(*arguments: Any, **named: Any) -> Any:
            nonlocal call
            call += 1
            if edited():
                alone = call in tape and len(arguments) == 1 and not named
                output = self._in_part(real, arguments[0], tape[call]) if alone else None
                self.skipped += output is not None
                return real(*arguments, **named) if output is None else output
            if call in tape:
                self.skipped += 1
                return tape[call].output.clone()
            before = dict(vars(module))
            output = real(*arguments, **named)
            stateless = all(name in before and before[name] is value for name, value in vars(module).items())
            if stateless and arrays.is_torch(output) and output.nbytes <= self._room:
                given = arguments[0].clone() if not named and _by_position(module, arguments, output) else None
                tape[call] = _Call(given, output.clone())
                self._room -= output.nbytes + (0 if given is None else given.nbytes)
            return output

        return forward
