"""What is known of iterable data sets."""

from __future__ import annotations

from typing import Any


def has_shuffle_buffer(examples: Any) -> bool:
    """For the iterables inside a data set of Hugging Face's. Their state leaves the buffer out, so
    that loading it would lose those samples."""
    inner = [getattr(examples, "ex_iterable", None), *getattr(examples, "ex_iterables", ())]
    return type(examples).__name__ == "BufferShuffledExamplesIterable" or any(
        map(has_shuffle_buffer, filter(None, inner))
    )


def has_exact_state(stream: Any) -> bool:
    has_state = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
    return has_state and not has_shuffle_buffer(getattr(stream, "_ex_iterable", None))
