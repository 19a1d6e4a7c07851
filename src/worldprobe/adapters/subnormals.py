"""Treating subnormal numbers as zero while a model runs.

Weight decay leaves many weights of a trained network below 1e-38, and an x86 processor multiplies those some twenty
times slower than other numbers.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_SUPPORTED = (platform.system(), platform.machine()) == ("Linux", "x86_64")
_Environment = ctypes.c_uint32 * 8  # C's fenv_t, whose last word is the processor's MXCSR register
_FLUSH_TO_ZERO, _DENORMALS_ARE_ZERO = 0x8000, 0x0040


@contextmanager
def flushed() -> Iterator[None]:
    if not _SUPPORTED:
        yield
        return
    library = ctypes.CDLL(None)
    saved = _Environment()
    library.fegetenv(saved)
    changed = _Environment(*saved)
    changed[-1] |= _FLUSH_TO_ZERO | _DENORMALS_ARE_ZERO
    library.fesetenv(changed)
    try:
        yield
    finally:
        library.fesetenv(saved)
