"""Reading and replacing the inputs and outputs of torch submodules, with plain hooks."""

import copy
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from worldprobe.adapters.discovery import torch_modules
from worldprobe.core import arrays
from worldprobe.core.arrays import Tensor
from worldprobe.core.errors import InputError

Path = tuple[Any, ...]


def find_modules(wanted: Any, functions: Sequence[Any]) -> dict[str, Any]:
    """The modules that `functions` use which match `wanted`: a module, or a dotted name in which * is one part."""
    modules = torch_modules(functions)
    inner = {id(child) for module in modules for child in module.children()}
    named = [
        (".".join(part for part in name.split(".") if part != "_orig_mod"), child)  # torch.compile adds that part
        for root in modules
        if id(root) not in inner
        for name, child in root.named_modules()
        if not hasattr(child, "_orig_mod")
    ]
    if not isinstance(wanted, str):
        return {next((name for name, module in named if module is wanted and name), type(wanted).__name__): wanted}
    pattern = re.escape(wanted).replace(r"\*", "[^.]+")
    found = [(name, module) for name, module in named if re.fullmatch(pattern, name)]
    if not found:
        known = ", ".join(repr(name) for name, _ in named[:30] if name) or "none; pass the module itself"
        raise InputError(f"No submodule matches {wanted!r}. The names are: {known}.")
    if len(dict(found)) < len({id(module) for _, module in found}):
        raise InputError(f"Several networks have a submodule {wanted!r}. Pass the module itself, not its name.")
    return dict(found)


def _tensors(value: Any, path: Path = ()) -> dict[Path, Tensor]:
    if arrays.is_torch(value):
        return {path: value}
    children = (
        value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple | list) else ()
    )
    return {inner: tensor for key, child in children for inner, tensor in _tensors(child, (*path, key)).items()}


def _replaced(value: Any, path: Path, new: Tensor) -> Any:
    if not path:
        return new
    child = _replaced(value[path[0]], path[1:], new)
    if isinstance(value, tuple):
        parts = [*value[: path[0]], child, *value[path[0] + 1 :]]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    changed = copy.copy(value)
    changed[path[0]] = child
    return changed


@dataclass(frozen=True)
class Hook:
    """One tensor among the inputs or outputs of a module, at one call or (None) at every call."""

    module: Any = field(repr=False)
    name: str
    side: str
    call: int | None
    path: Path | None

    def rewrite(self, value: Any, change: Callable[[Tensor], Tensor]) -> Any:
        tensors = _tensors(value)
        path = next(iter(tensors)) if self.path is None and len(tensors) == 1 else self.path
        if path is None or path not in tensors:
            choices = ", ".join(f"path={(p[0] if len(p) == 1 else p)!r}" for p in tensors)
            raise InputError(f"The {self.side} of {self.name} holds {len(tensors)} tensors. Choose one: {choices}.")
        return _replaced(value, path, change(tensors[path]))

    def never_fired(self) -> InputError:
        which = "" if self.call is None else f" {self.call + 1} times (call={self.call} counts from 0)"
        return InputError(
            f"{self.name} was never called{which}, so an edit there would do nothing. Hooks miss a direct "
            ".forward() call, and modules whose weights are used without calling them, such as "
            "MultiheadAttention.out_proj. Address the module that encloses it, "
            "and check that it runs at the step edited."
        )


def _attach(hook: Hook, change: Callable[[Tensor], Tensor]) -> Any:
    calls = -1

    def wanted() -> bool:
        nonlocal calls
        calls += 1
        return hook.call in (None, calls)

    def before(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not wanted():
            return None
        given = hook.rewrite(dict(enumerate(args)) | kwargs, change)
        return tuple(given[i] for i in range(len(args))), {name: given[name] for name in kwargs}

    def after(module: Any, args: tuple[Any, ...], output: Any) -> Any:
        if not wanted():
            return None
        changed = hook.rewrite(output, change)
        # The caller of an in-place module may ignore what it returns.
        return output.copy_(changed) if getattr(module, "inplace", False) is True else changed

    try:
        if hook.side == "input":
            return hook.module.register_forward_pre_hook(before, with_kwargs=True)
        return hook.module.register_forward_hook(after)
    except (RuntimeError, AttributeError) as error:
        raise InputError(f"{hook.name} takes no hooks ({error}). Use the plain torch.nn.Module.") from None


@contextmanager
def hooked(changes: Mapping[Hook, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Within the block each hooked tensor passes through its function. Calls are counted from its start."""
    with ExitStack() as stack:
        if changes and "torch._dynamo" in sys.modules:  # compiled code skips hooks that were added later
            stack.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))
        for hook, change in changes.items():
            stack.callback(_attach(hook, change).remove)
        yield
