"""Batches, built ahead of the step in other processes, and sent to the device as one pinned buffer each.

Processes and not threads: building a batch is partly Python, and the thread that launches kernels would wait for the
interpreter's lock. They are forked, so they share the corpus and the objective. Only Linux forks safely; elsewhere each
batch is built when it is asked for.

A debugger cannot stop in a worker. So under a debugger there are no workers, and once a worker meets a
breakpoint(), that batch and all later ones are built in the process that trains.
"""

import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model import Packing
from support.cli import Item, UserError, become_worker, stop_requests
from support.runtime import Runtime

ALIGNMENT = 64  # bytes; compiled kernels assume 16
PATIENCE = 2  # seconds for which a request to stop waits for a batch
MOST_WORKERS = 4
STEPS_AHEAD = 2 * MOST_WORKERS  # the same with any number of workers, since a step's arguments may read the clock


# One buffer for all of a batch's tensors, which stand in lists and named tuples.


@dataclass(frozen=True)
class Slot:
    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class FlatBatch(NamedTuple):
    structure: object  # the item, with a Slot for each tensor
    data: bytearray


def replaced(item: object, wanted: type[Item], replace: Callable[[Item], object]) -> object:
    """`item`, with each `wanted` in it put through `replace`."""
    if isinstance(item, wanted):
        return replace(item)
    if isinstance(item, list):
        return [replaced(part, wanted, replace) for part in item]
    if isinstance(item, tuple):
        parts: list[Any] = [replaced(part, wanted, replace) for part in item]
        return type(item)(*parts)
    return item


def flatten(item: object) -> FlatBatch:
    data = bytearray(ALIGNMENT)  # never empty

    def store(tensor: Tensor) -> Slot:
        data.extend(bytes(-len(data) % ALIGNMENT))
        start = len(data)
        data.extend(tensor.numpy().tobytes())
        return Slot(start, len(data), tensor.dtype, tuple(tensor.shape))

    return FlatBatch(replaced(item, Tensor, store), data)


def unflatten(flat: FlatBatch, runtime: Runtime) -> Any:
    buffer = runtime.send(torch.frombuffer(flat.data, dtype=torch.uint8))

    def view(slot: Slot) -> Tensor:
        return buffer[slot.start : slot.stop].view(slot.dtype).view(slot.shape).detach()

    item = replaced(flat.structure, Slot, view)
    return replaced(item, Packing, lambda packing: packing._replace(flash=runtime.flash))


def deliver(item: Item, runtime: Runtime) -> Item:
    """`item` on the device, in one copy."""
    return unflatten(flatten(item), runtime)


# Building ahead.


def worker_count(runtime: Runtime) -> int:
    """One keeps up with a CPU. A GPU's step can be shorter than building its batch, so it gets the spare cores."""
    if runtime.device.type == "cpu":
        return 1
    spare = len(os.sched_getaffinity(0)) // runtime.local_ranks - 1
    return max(1, min(spare, MOST_WORKERS))


def ahead(stream: Iterator[Item], runtime: Runtime) -> contextlib.AbstractContextManager[Iterator[Item]]:
    """The items of an endless `stream`."""
    numbered = enumerate(stream)

    def item_at(number: int) -> Item:
        """After a breakpoint, this process's copy of the stream has to catch up with the worker's."""
        return next(item for at, item in numbered if at == number)

    return steps(item_at, zip(itertools.count()), runtime, workers=1)


def is_debugged() -> bool:
    """Debuggers set a trace function, or from Python 3.12 on they may register with sys.monitoring."""
    monitoring = getattr(sys, "monitoring", None)
    return bool(sys.gettrace() or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)))


@contextlib.contextmanager
def steps(
    build: Callable[..., Item], step_arguments: Iterator[tuple[Any, ...]], runtime: Runtime, workers: int = 0
) -> Iterator[Iterator[Item]]:
    """build(*arguments) for each of the endless `step_arguments`. An error is raised when its item is asked for."""
    may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon  # a Pool's worker may not
    if not may_fork or is_debugged():
        yield built_here(build, step_arguments, runtime)
        return
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    with contextlib.ExitStack() as closing:
        for _ in range(workers or worker_count(runtime)):
            pipe, far_end = context.Pipe()
            pipes.append(closing.enter_context(pipe))
            worker = context.Process(target=serve, args=(build, far_end), daemon=True)
            with far_end:
                worker.start()
            closing.callback(worker.join)
            closing.callback(worker.kill)
        yield received(build, step_arguments, pipes, runtime)


def built_here(
    build: Callable[..., Item], step_arguments: Iterable[tuple[Any, ...]], runtime: Runtime
) -> Iterator[Item]:
    return (deliver(build(*arguments), runtime) for arguments in step_arguments)


def received(
    build: Callable[..., Item], step_arguments: Iterator[tuple[Any, ...]], pipes: Sequence[Connection], runtime: Runtime
) -> Iterator[Item]:
    awaited: deque[tuple[Any, ...]] = deque(maxlen=STEPS_AHEAD + 1)
    for number, arguments in enumerate(step_arguments):
        awaited.append(arguments)
        with contextlib.suppress(ConnectionError):  # that shows when the batch is due
            pipes[number % len(pipes)].send(arguments)
        if number >= STEPS_AHEAD:
            due = pipes[(number - STEPS_AHEAD) % len(pipes)]
            while not due.poll(PATIENCE):
                if stop_requests:
                    raise UserError("stopped while waiting for a batch: the objective is slow, or hangs")
            try:
                message = pickle.loads(due.recv_bytes())
            except (EOFError, OSError):
                raise UserError("a process that builds batches has died, perhaps for lack of memory") from None
            if isinstance(message, Breakpoint):
                yield from built_here(build, itertools.chain(awaited, step_arguments), runtime)
                return
            if isinstance(message, BaseException):
                raise message
            yield unflatten(message, runtime)


class Breakpoint(BaseException):
    """In place of a debugger's prompt, which a worker has no terminal for."""


def refuse_debugger(event: str, details: object) -> None:
    if event in ("builtins.breakpoint", "pdb.Pdb"):
        raise Breakpoint


def serve(build: Callable[..., Any], pipe: Connection) -> None:
    """A worker. A full pipe holds it back. It runs until its parent kills it or dies."""
    become_worker()
    gc.freeze()  # what the parent left may be on a GPU, which a forked process must not touch
    torch.set_num_threads(1)  # the parent's threads do not exist here
    sys.addaudithook(refuse_debugger)
    while True:
        arguments = pipe.recv()
        try:
            message = pickle.dumps(flatten(build(*arguments)))
        except Breakpoint:
            message = pickle.dumps(Breakpoint())
        except (Exception, SystemExit) as error:
            message = pickle.dumps(portable(error))
        pipe.send_bytes(message)


def portable(error: BaseException) -> BaseException:
    """A copy that can cross to the parent, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:  # such as a class whose constructor takes other arguments than its message
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In the process that builds batches:\n{trace}")
    return copy
