"""Steers the iterators of torchdata's StatefulDataLoader.

Loading its state asks the sampler for more passes than the first run did, which changes the order
of most. So a pass over a map-style data set is begun as it first was, and its indices are skipped.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from sgang._keep.patches import Patches

Draw = Callable[[Iterator[Any]], Iterator[Any]]


def iterator_with_workers() -> Any:
    module = sys.modules["torchdata.stateful_dataloader.stateful_dataloader"]
    return module._StatefulMultiProcessingDataLoaderIter


def own_state(loader: Any) -> dict[str, Any]:
    """What the script has loaded into it for its next pass."""
    has_begun = loader._initial_iter_for_state_dict and loader._iterator._num_yielded
    return dict(loader.state_dict() if has_begun else loader.next_iter_state or {})


def start_from(loader: Any, state: dict[str, Any]) -> None:
    # Asking for its state has made it start workers that tag nothing.
    if state or loader._initial_iter_for_state_dict:
        loader.load_state_dict(state)
    loader.next_iter_state = state or None


def before_reset(patches: Patches, action: Callable[[], None]) -> None:
    """Workers that were there already have only been reset."""

    def around(reset: Callable[..., None], *arguments: Any, **options: Any) -> None:
        action()
        reset(*arguments, **options)

    patches.wrap(iterator_with_workers(), "_reset", around)


def count_as_read(batches: Any, count: int) -> None:
    batches._num_yielded += count


def draw_through(batches: Any, draw: Draw) -> None:
    inner, next_index = weakref.proxy(batches), type(batches)._next_index
    batches._next_index = draw(iter(lambda: next_index(inner), object())).__next__


def draw_ahead_through(patches: Patches, draw: Draw) -> None:
    """Workers are given their first indices while the iterator is being made."""
    steered: list[bool] = []

    def around(put_index: Callable[[Any], None], batches: Any) -> None:
        if not steered:
            steered.append(True)
            draw_through(batches, draw)
        put_index(batches)

    patches.wrap(iterator_with_workers(), "_try_put_index", around)
