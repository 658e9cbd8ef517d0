"""What is known of iterable data sets."""

from __future__ import annotations

from typing import Any

# Among the iterables inside a data set of Hugging Face's. The state of the first leaves its buffer
# out, so that loading it would lose those samples. The second's cannot be loaded in a worker.
SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"
_CONCATENATION = "VerticallyConcatenatedMultiSourcesExamplesIterable"


def has_part(stream: Any, kind: str) -> bool:
    inner = [getattr(stream, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(stream, "ex_iterables", ())
    return type(stream).__name__ == kind or any(
        has_part(each, kind) for each in inner if each is not None
    )


def has_exact_state(stream: Any) -> bool:
    has_state = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
    return (
        has_state and not has_part(stream, SHUFFLE_BUFFER) and not has_part(stream, _CONCATENATION)
    )
