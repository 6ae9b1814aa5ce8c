"""What a worker does, and the program of a worker process. `process.py` is the other end."""

import ctypes
import mmap
import pickle
import re
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from python_ops.errors import DataError, NotPortable, Outage, bare, summary
from python_ops.plan.randomness import KeyedRandom
from python_ops.plan.steps import Draw
from python_ops.samples import worker_state
from python_ops.samples.loading import SampleLoader
from python_ops.samples.sample import Sample, with_views
from python_ops.storage.held import Held, holding
from python_ops.storage.remote import still_wanted
from python_ops.storage.remote.cancellation import Unwanted
from python_ops.storage.remote.hosts import HostNews
from python_ops.workers import isolation
from python_ops.workers.arena import SMALL_BYTES, Arena, Block, SharedArena, block_of
from python_ops.workers.channel import Channel
from python_ops.workers.pickling import dumps_for_parent

Errors = dict[int, BaseException]
"""By a draw's place in its request."""

_CUDA_IN_FORK = re.compile("re-initialize CUDA in forked|CUDA error: initialization error")
_SHARES_CONNECTION = (
    "it uses a socket or pipe that the training process has opened, which workers cannot share. "
    "Have each worker open its own, on first use"
)


class Status(ctypes.Structure):
    """What a worker and the training process share, to be read even after a crash or in a stall."""

    _fields_ = (
        ("place", ctypes.c_int64),  # of the draw that is being loaded, in its request
        ("is_stopping", ctypes.c_bool),  # No further sample is to be begun.
    )


class Runner:
    """Loads samples in the thread that calls it."""

    def __init__(self, loader: SampleLoader, arena: Arena, status: Status) -> None:
        self._loader, self._arena, self._scratch = loader, arena, Arena()
        self.status = status
        self._kept: list[Sample] = []

    def load(
        self, draws: Sequence[Draw], given: Sequence[Any], held: Held
    ) -> tuple[list[Sample], Errors]:
        """With a `collate_fn` it keeps the samples for that, and returns only what they counted."""
        loader, samples, errors, is_wanted = self._loader, [], Errors(), still_wanted.get()
        with holding(held):
            for place, draw in enumerate(draws):
                self.status.place = place
                try:
                    if not is_wanted():
                        raise Unwanted
                    if loader.collate:
                        kept = loader.look(draw, given[place], self._scratch.empty)
                        self._kept += kept, *kept.views
                        samples.append(_counts_of(kept))
                    else:
                        samples.append(loader.load(draw, given[place], self._arena, self._scratch))
                except (Outage, Unwanted) as error:  # Each of the rest might wait just as long.
                    return samples, errors | dict.fromkeys(range(place, len(draws)), error)
                except Exception as error:
                    errors[place] = error
        return samples, errors

    def collate(self, is_wanted: bool) -> Any:
        """The batch of the samples that it has kept. It keeps none after this."""
        kept, self._kept = self._kept, []
        return self._loader.collated(kept) if kept and is_wanted else None

    def close(self) -> None:
        self._arena.close()
        self._scratch.close()


def _counts_of(sample: Sample) -> Sample:
    views = list(map(_counts_of, sample.views))
    return Sample(sample.draw, {}, sample.part, sample.counts, None, sample.seconds, views)


class _Server:
    def __init__(self, loader: SampleLoader, channel: Channel, descriptors: list[int]) -> None:
        memory, *self._held_memory = descriptors
        self._channel, self._arena = channel, SharedArena(memory, start=mmap.PAGESIZE)
        self._first_page = Block(mmap.PAGESIZE, memory)
        status = Status.from_address(self._first_page.address)
        still_wanted.set(lambda: not status.is_stopping)
        self._runner, self._hosts = Runner(loader, self._arena, status), HostNews()
        self._lent: dict[int, np.ndarray] = {}
        """By their block's offset, the arrays that the training process still uses."""
        self._warnings: list[tuple[str, type[Warning]]] = []
        warnings.showwarning = self._keep_warning

    def run(self) -> None:
        answer: tuple = "ready", None
        while True:
            news = self._arena.given_back, self._warnings
            isolation.flush_output()
            self._channel.send(dumps_for_parent((*answer, *news, self._hosts.to_send())))
            for items in news:
                items.clear()
            action, request, returned, share, hosts = pickle.loads(self._channel.receive())
            self._hosts.receive(hosts)
            for offset in returned:
                del self._lent[offset]
            self._arena.most_blocks = share
            try:
                answer = "done", (self._load if action == "load" else self._collate)(*request)
                if isolation.has_used_parents_connection():
                    raise NotPortable(_SHARES_CONNECTION)
            except NotPortable as error:
                answer = "not portable", str(error)

    def _load(self, draws: list[tuple], given: list[Any], files: list) -> tuple:
        """Large arrays go by their block's place in the shared file, and all else is pickled."""
        held = Held(self._held_memory[0] if files else -1, files)
        drawn = [Draw(row, KeyedRandom(key), lap) for row, key, lap in draws]
        samples, errors = self._runner.load(drawn, given, held)
        packed, large = [], []
        for number, sample in enumerate(with_views(samples)):
            fields, small = sample.fields, []
            for name, value in fields.items():
                if isinstance(value, np.ndarray):
                    fields[name] = None
                    if value.base is not None and block_of(value):
                        large.append((number, name, self._lend(value)))
                    else:
                        small.append((name, value.shape, value.dtype, value.tobytes()))
            notes = sample.part, sample.counts, sample.notes, sample.seconds
            packed.append((fields, small, len(sample.views), *notes))
        sent = {place: _portable(error) for place, error in errors.items()}
        return _pickled("a sample", packed), large, sent

    def _collate(self, is_wanted: bool) -> tuple:
        try:
            batch = self._runner.collate(is_wanted)
        except Exception as error:
            return None, [], _portable(error)
        lent = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (size := buffer.raw().nbytes) >= SMALL_BYTES:
                (copy := self._arena.empty((size,), np.uint8)).data[:] = buffer.raw()
                lent.append(self._lend(copy))
            return size < SMALL_BYTES

        return _pickled("the result of collate_fn", batch, is_in_band), lent, None

    def _lend(self, array: np.ndarray) -> tuple:
        block: Any = block_of(array)
        self._lent[block.offset] = array
        return array.shape, array.dtype.str, block.offset, block.size

    def _keep_warning(self, message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        self._warnings.append((str(message), category))


def _pickled(what: str, value: object, is_in_band: Any = None) -> bytes:
    try:
        return dumps_for_parent(value, is_in_band)
    except Exception as error:  # Pickling runs the user's code, which may raise anything.
        raise NotPortable(f"{what} cannot be pickled: {summary(error)}") from None


def _portable(error: BaseException) -> tuple[BaseException, str | None]:
    """The error, or one with its message if it would not survive pickling; and its traceback."""
    if _CUDA_IN_FORK.search(str(error)):
        raise NotPortable("it uses CUDA, which a forked process cannot")
    text = None if isinstance(error, DataError) else "".join(traceback.format_exception(error))
    try:
        if str(pickle.loads(dumps_for_parent(error))) == str(error):
            return error, text
    except Exception:
        pass
    return bare(error) if isinstance(error, DataError) else RuntimeError(str(error)), text


def serve(
    loader: SampleLoader,
    channel: Channel,
    descriptors: list[int],
    number: int,
    count: int,
    seed: int,
) -> None:
    """Worker `number` of `count`. The descriptors are of its own memory, and the read-ahead's."""
    worker_state.begin(number, count, seed, loader.dataset)
    try:
        _Server(loader, channel, descriptors).run()
    finally:
        isolation.flush_queues()
