"""Where blocks of episodes run: in this process, in local workers, or on a Dask cluster."""

import math
import os
import sys
import threading
import uuid
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from joblib.externals import loky
from threadpoolctl import ThreadpoolController

from worldprobe.adapters.worlds import open_world
from worldprobe.core.arrays import Array
from worldprobe.core.deadlines import seconds_left, stop_if_late
from worldprobe.core.errors import InputError, optional, require_count
from worldprobe.core.keeping import Store, keeping
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.engine.behaviours import Behaviour
from worldprobe.engine.canary import canary
from worldprobe.engine.loop import Runs, run_block
from worldprobe.engine.steppers import WORTH_STARTING, SpareCores

Work = tuple[Array, str | None]
Job = tuple[Subject, Behaviour, Streams]
_ONE_AT_A_TIME = threading.Lock()  # global generators are seeded, so a Dask worker's threads must take turns
_CHECKED: dict[str, tuple[Job, Store]] = {}
"""A worker's latest run, so that its later batches need no unpickling, checking or compiling."""
_CONTROLLERS: dict[int, ThreadpoolController] = {}
_EXECUTORS: dict[tuple[int, int], Any] = {}


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    """Blocks get the same number of threads wherever they run, since sums can round differently with more."""
    with ExitStack() as stack:
        if len(sys.modules) not in _CONTROLLERS:  # finding the loaded libraries is slow, and they change with imports
            _CONTROLLERS[len(sys.modules)] = ThreadpoolController()
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        stack.enter_context(_CONTROLLERS[len(sys.modules)].limit(limits=count, user_api="blas"))
        yield


def _unpack(payload: bytes, places: tuple[str, list[str]]) -> Job:
    sys.path += [path for path in places[1] if path not in sys.path]  # the subject file's neighbours
    if Path(places[0]).is_dir():
        os.chdir(places[0])
    return cloudpickle.loads(payload)


def _run_elsewhere(
    payload: bytes, run: str, places: tuple[str, list[str]], threads: int, expected: Array | None, work: Sequence[Work]
) -> list[Runs] | str:
    """The blocks' results, or why this process does not have the same subject.

    Imported modules are imported afresh here, so what the subject file did to them is missing.
    """
    with _ONE_AT_A_TIME, ExitStack() as stack:
        try:
            job, store = _CHECKED.get(run) or (_unpack(payload, places), Store())
            subject, behaviour, streams = job
            stack.enter_context(keeping(store))
            world = stack.enter_context(open_world(subject))
            stack.enter_context(limited_threads(threads))
            found = None if run in _CHECKED else canary(world, behaviour, streams)
        except Exception as error:
            return f"it fails there with {type(error).__name__}: {error}"
        if not (
            found is None
            or expected is None
            or (found.shape == expected.shape and np.allclose(found, expected, 1e-5, 1e-7, True))
        ):
            return "it gives other results there"
        _CHECKED.clear()
        _CHECKED[run] = job, store
        return [run_block(world, behaviour, streams, block, label) for block, label in work]


class CannotTravel(InputError):
    """The subject would not be the same in a worker."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The subject cannot be sent to workers: {reason}. Everything it needs must be picklable and reached from "
            "its functions, not set on an imported module. Or use one worker."
        )


@dataclass
class Pool:
    """Attributes:
    count: Local workers. None is one per core, once that is worth their start.
    client: A Dask client, in place of local workers.
    """

    count: int | None = 1
    client: Any = None
    threads: int = 1
    spent: float = 0.0
    spare_cores: SpareCores = field(default_factory=SpareCores)

    @property
    def size(self) -> int:
        if self.client is not None:
            return max(1, len(self.client.nthreads()))
        return self.count or max(1, loky.cpu_count() // self.threads)

    def helps(self, blocks: int, pace: float, compiled: bool = False) -> bool:
        """Whether to send out the remaining `blocks`, which take about `pace` seconds each.

        Compiled code uses every core by itself, and each worker would compile it again.
        """
        if self.client is not None:
            return blocks > 0
        worth = self.count is not None or (
            self.spent + blocks * pace > WORTH_STARTING and not (compiled or _on_accelerator())
        )
        return blocks > 1 and self.size > 1 and worth

    @property
    def is_our_idea(self) -> bool:
        """Whether nobody asked for workers, so that doing without them needs no word."""
        return self.count is None and self.client is None

    def run(self, job: Job, expected: Array | None, work: Sequence[Work], pace: float) -> Iterator[tuple[Work, Runs]]:
        """Results as they finish. Blocks travel in small batches, which changes no result."""
        try:
            payload = cloudpickle.dumps(job)
        except Exception as error:
            raise CannotTravel(str(error)) from None
        size = int(max(1, min(len(work) // (4 * self.size), 2.0 / max(pace, 0.25))))
        batches = [work[start : start + size] for start in range(0, len(work), size)]
        fixed = (uuid.uuid4().hex, (str(Path.cwd()), [path for path in sys.path if path]), self.threads, expected)
        with closing((self._local if self.client is None else self._dask)(payload, fixed, batches)) as finished:
            for batch, results in finished:
                if isinstance(results, str):
                    raise CannotTravel(results)
                yield from zip(batch, results, strict=True)

    def _local(
        self, payload: bytes, fixed: Any, batches: list[Sequence[Work]]
    ) -> Generator[tuple[Sequence[Work], list[Runs] | str], None, None]:
        left = dict(enumerate(batches))
        for _ in range(3):
            executor = _executor(self.size, self.threads)
            try:
                pending = {
                    executor.submit(_run_elsewhere, payload, *fixed, batch): index for index, batch in left.items()
                }
                for future in _as_completed(pending):
                    results = future.result()
                    yield left.pop(pending[future]), results
                return
            except loky.BrokenProcessPool:
                continue
            finally:
                if left:
                    _stop_workers()
        raise InputError("Worker processes died three times, perhaps for want of memory. Use fewer workers, or one.")

    def _dask(
        self, payload: bytes, fixed: Any, batches: list[Sequence[Work]]
    ) -> Generator[tuple[Sequence[Work], list[Runs] | str], None, None]:
        # A task's result, unlike scattered data, is made again if its worker is lost.
        shared = self.client.submit(bytes, payload, pure=False)
        pending = {self.client.submit(_run_elsewhere, shared, *fixed, batch, pure=False): batch for batch in batches}
        try:
            timeout = None if math.isinf(seconds_left()) else max(seconds_left(), 0.001)
            finished = optional("distributed", "dask").as_completed(list(pending), self.client.loop, timeout=timeout)
            for future in finished:
                results = future.result()
                yield pending.pop(future), results
        except TimeoutError:
            stop_if_late()
            raise
        finally:
            if pending:
                self.client.cancel([*pending, shared])


def _as_completed(pending: Iterable[Any]) -> Iterator[Any]:
    left = set(pending)
    while left:
        stop_if_late()
        done, left = futures.wait(left, 0.2, futures.FIRST_COMPLETED)
        yield from done


def _executor(size: int, threads: int) -> Any:
    """Workers that stay between runs. They are our own: joblib's reusable ones belong to the user."""
    if (size, threads) not in _EXECUTORS:
        _stop_workers()
        limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        _EXECUTORS[size, threads] = loky.ProcessPoolExecutor(size, timeout=60, env=limits, initializer=_watch_parent)
    return _EXECUTORS[size, threads]


def _stop_workers() -> None:
    while _EXECUTORS:
        _EXECUTORS.popitem()[1].shutdown(wait=False, kill_workers=True)


def _watch_parent() -> None:
    """End this worker soon after its parent is killed."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            threading.Event().wait(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _on_accelerator() -> bool:
    """A model on a GPU is better off in one process."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    return bool((torch and torch.cuda.is_initialized()) or (jax and jax.default_backend() != "cpu"))


POOL: ContextVar[Pool | None] = ContextVar("pool", default=None)


@contextmanager
def workers(count: int | None = None, *, dask: Any = None, threads: int = 1) -> Iterator[None]:
    """Within the block, closed-loop runs are spread out. Results are bit-identical however that is done.

    Args:
        count: Local processes. By default one per core, once a run is long enough to pay for their start.
        dask: A scheduler's address, or a `distributed.Client`.
        threads: Threads for each block's linear algebra. This one can change the last bits of a result.
    """
    require_count("workers", 1 if count is None else count)
    require_count("threads", threads)
    with ExitStack() as stack:
        if isinstance(dask, str):
            try:
                dask = stack.enter_context(
                    optional("distributed", "dask").Client(dask, timeout=20, set_as_default=False)
                )
            except (OSError, ValueError) as error:
                if isinstance(error, InputError):
                    raise
                raise InputError(f"Cannot reach a Dask scheduler at {dask} ({error}). Check the address.") from None
        pool = Pool(count, dask, threads)
        stack.callback(pool.spare_cores.stop)
        stack.callback(POOL.reset, POOL.set(pool))
        yield
