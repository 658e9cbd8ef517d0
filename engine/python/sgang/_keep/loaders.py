"""The position in a loader's data."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from sgang._keep.items import Item
from sgang._keep.models import is_a
from sgang._keep.patches import Patches
from sgang._keep.reading import Reader
from sgang._keep.sampling import Sampling
from sgang._keep.values import UnsupportedError, decode, encode

Iterate = Callable[[], Iterator[Any]]


class _Batches:
    """A loader's iterator, with a function in place of its __next__."""

    def __init__(self, inner: Iterator[Any], take: Callable[[Iterator[Any]], Any]) -> None:
        self._inner, self._take = inner, take

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        return self._take(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)


class _SizedBatches(_Batches):
    def __len__(self) -> int:
        return len(self._inner)  # type: ignore[arg-type]


def _batches(inner: Iterator[Any], take: Callable[[Iterator[Any]], Any]) -> _Batches:
    return (_SizedBatches if hasattr(inner, "__len__") else _Batches)(inner, take)


def _intercept(loader: Any, handle: Callable[[Iterate], Iterator[Any]], patches: Patches) -> None:
    """iter(loader) looks only at the class."""
    kind = type(loader)

    def around(iterate: Callable[[Any], Iterator[Any]], each: Any) -> Iterator[Any]:
        return handle(lambda: iterate(each)) if each is loader else iterate(each)

    inherited = getattr(vars(kind).get("__iter__"), "inherited", "__iter__" not in vars(kind))
    try:
        patches.wrap(kind, "__iter__", around)
    except TypeError:
        raise UnsupportedError(f"a {kind.__name__} has no position; use a DataLoader") from None
    kind.__iter__.inherited = inherited


def _is_being_read(loader: Any) -> bool:
    sampler = getattr(loader, "_index_sampler", None)
    if sampler is None or getattr(loader, "persistent_workers", False):
        return False
    # Looking for what refers to it takes long, so the count comes first.
    if sys.getrefcount(sampler) <= 3 or is_a(loader, "StatefulDataLoader"):
        return False
    holders = gc.get_referrers(sampler)
    return any(
        is_a(each, "_BaseDataLoaderIter") or (isinstance(each, dict) and "_sampler_iter" in each)
        for each in holders
    )


class Position(Item):
    """Of a DataLoader, Accelerate's wrappers of one, or any other class of iterable."""

    def __init__(self, name: str, loader: Any, patches: Patches, held: int = 0) -> None:
        """`held` is how many batches the caller may take before it uses them."""
        self._name, self._patches, self._held = name, patches, held
        self.before_batch: Callable[[], None] = lambda: None
        self.unused: Callable[[], int] = lambda: 0
        # False while an iterator would be a look at the data, as from a callback.
        self.is_for_training = True
        self._awaits_inner = False
        self.notices: list[str] = []
        self.passes = self.taken = 0
        self.batches = 0  # that this process has taken
        self._beginning: dict[str, Any] = {}
        self._handed: tuple[Any, Any] = (None, None)
        self._in_use: Callable[[], Any] = lambda: None
        self._resumed: dict[str, Any] | None = None
        self._same_ranks = True
        self._at_end: bytes | None = None
        self._slices = 0
        self.loader: Any = None
        self._attached: list[Any] = []
        if _is_being_read(loader):
            raise UnsupportedError("its loader has an iterator already; make that afterwards")
        self.attach(loader)

    def attach(self, loader: Any) -> None:
        """Follows that loader from its next pass on."""
        if loader is self.loader:
            return
        if not getattr(loader, "in_order", True) and loader.num_workers:
            raise UnsupportedError("its loader has in_order=False")
        self.loader = loader
        inner = getattr(loader, "__dict__", {}).get("base_dataloader", loader)
        self._is_wrapper = inner is not loader
        self._dispatches = is_a(loader, "DataLoaderDispatcher")
        takes_all = self._dispatches and not (loader.split_batches or loader.submesh_tp)
        self._reads_per_batch = loader.state.num_processes if takes_all else 1
        depth = (self._is_wrapper + self._held) * self._reads_per_batch
        self._sampling = Sampling(loader)
        self._reader = Reader(inner, self._sampling, depth)
        if any(loader is each for each in self._attached):
            return
        self._attached.append(loader)
        _intercept(loader, self._iterate, self._patches)
        if self._is_wrapper:
            _intercept(inner, self._read_inner, self._patches)
        if self._dispatches and not loader._drop_last:
            self._patches.wrap(loader, "slice_fn", self._slice)
        # Workers that are there already tag nothing, and those that stay would go on doing so.
        if getattr(inner, "persistent_workers", False) and not is_a(inner, "StatefulDataLoader"):
            inner._iterator = None
        if getattr(inner, "persistent_workers", False):
            self._patches.on_undo(lambda: setattr(inner, "_iterator", None))

    def batch_size(self) -> int:
        sampler = getattr(self.loader, "batch_sampler", None)
        return getattr(self.loader, "batch_size", None) or getattr(sampler, "batch_size", None) or 0

    def settings(self) -> dict[str, str]:
        size = self.batch_size()
        try:
            samples = str(len(self.loader.dataset))
        except (TypeError, AttributeError):
            samples = "unknown"
        return {f"the batch size of {self._name}": str(size), f"the size of {self._name}": samples}

    def _read(self, iterate: Iterate) -> Iterator[Any]:
        return _batches(self._reader.start(iterate), self._reader.next)

    def _read_inner(self, iterate: Iterate) -> Iterator[Any]:
        """A wrapper makes its loader's iterator when its own first batch is taken."""
        return self._read(iterate) if self._awaits_inner else self._reader.iterate_aside(iterate)

    def _iterate(self, iterate: Iterate) -> Iterator[Any]:
        if not self.is_for_training:
            return iterate() if self._is_wrapper else self._reader.iterate_aside(iterate)
        resumed, self._resumed = self._resumed, None
        self._reader.begin_pass()
        if resumed is None:
            self._sampling.catch_up()
            self._beginning = {"sampling": self._sampling.get()}
            self.passes, self.taken = self.passes + 1, 0
        else:
            self._sampling.resume(self._beginning["sampling"], self._same_ranks)
            if resumed["at_end"]:
                self._sampling.set(resumed["at_end"], self._same_ranks)
                self.loader.iteration += 1
                iterate = ().__iter__
            else:
                self._reader.resume(self._beginning["reader"], resumed["reader"], self._same_ranks)
        self._at_end = resumed["at_end"] if resumed else None
        self._slices = 0
        batches = _batches(iterate() if self._is_wrapper else self._read(iterate), self._take)
        self._in_use = weakref.ref(batches)
        return batches

    def _take(self, batches: Iterator[Any]) -> Any:
        self.before_batch()
        self._awaits_inner = True
        try:
            batch = next(batches)
        except StopIteration:
            self.end_pass()
            raise
        finally:
            self._awaits_inner = False
        self.taken += 1
        self.batches += 1
        # A wrapper that is given nothing to read does not end its pass as it otherwise would.
        if self._is_wrapper and self.loader.end_of_dataloader:
            self._at_end = self._sampling.get()
        return batch

    def _slice(self, cut: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The dispatcher pads its last batch with samples of its first."""
        self._slices += self._awaits_inner
        if self._slices > 1 or not self._awaits_inner:
            return cut(*arguments, **options)
        if "padding" not in self._beginning or not self._same_ranks:
            padding = cut(*arguments, **options)
            with contextlib.suppress(UnsupportedError):
                self._beginning = {**self._beginning, "padding": encode(padding)}
            return padding
        return decode(self._beginning["padding"])

    def in_pass(self) -> bool:
        return self._resumed is not None or self._in_use() is not None

    def end_pass(self) -> None:
        self._in_use = lambda: None

    def take_beginning(self) -> bool:
        """Whether beginning() has changed since the last call."""
        if not self.in_pass() and "between" not in self._beginning:
            self._beginning = {"between": self._sampling.get()}
        before, self._handed = self._handed, (self._beginning, self._reader.beginning)
        return any(old is not new for old, new in zip(before, self._handed))

    def beginning(self) -> dict[str, Any]:
        """What stays the same throughout a pass, and may be large."""
        if self._resumed is not None:
            return self._beginning
        return {**self._beginning, "reader": self._reader.beginning}

    def small(self) -> Any:
        if self._resumed is not None:
            return self._resumed
        state = {"passes": self.passes, "generators": self._reader.randomness.others()}
        # A pass that has begun has them in its position.
        if not self.in_pass() or self._at_end or not self._reader.started:
            state["workers"] = self._reader.lasting()
        if not self.in_pass():
            return state
        used = self.taken - self.unused()
        reader = self._reader.position(used * self._reads_per_batch)
        return state | {"used": used, "reader": reader, "at_end": self._at_end}

    def load(self, state: Any, beginning: dict[str, Any], scale: float, multiple: int) -> None:
        """`scale` is the old number of ranks over the new. The pass then goes on from a `multiple`
        of batches."""
        self._same_ranks = scale == 1
        self.passes, self._beginning = state["passes"], beginning
        if self._same_ranks:
            self._reader.randomness.set_others(state["generators"])
            self._reader.load_lasting(state.get("workers", {}))
        if "used" not in state:
            self._sampling.set(beginning["between"], self._same_ranks)
            return
        if not self._same_ranks:
            used = int(state["used"] * scale) // multiple * multiple
            reader: dict[str, Any] = {"used": used, "cursor": None, "read_ahead": {}, "indices": []}
            if self._dispatches and self.loader.state.process_index == 0:
                reader = state["reader"]
            elif self._dispatches:
                reader["used"] = 0
            state = state | {"used": used, "reader": reader}
        self._resumed, self.taken = state, state["used"]
        if state["reader"]["used"] and self._reader.would_replay(state["reader"]):
            self.notices.append(
                f"{self._name} has no exact position to go back to, so it is replayed: "
                f"{state['reader']['used']} batches are read again and skipped"
            )
