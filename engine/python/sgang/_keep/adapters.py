"""What the adapters for Trainer and Lightning have in common."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch

from sgang._keep.keeper import Keeper
from sgang._keep.models import is_a
from sgang._keep.tensors import digest, sample
from sgang._keep.values import cause_of

Release = tuple[int, int]


def unknown_release(
    name: str,
    version: str,
    known: tuple[Release, Release],
    methods: Mapping[Any, Mapping[str, str]],
) -> str | None:
    """Why the adapter must step aside, if it must.

    `known` is the first release that it knows, and the first that it does not. `methods` has the
    arguments of those that the adapter wraps, by class and name.
    """
    release = tuple(int(number) for number in re.findall(r"\d+", f"{version}.0")[:2])
    alike = all(
        hasattr(kind, method)
        and " ".join(inspect.signature(getattr(kind, method)).parameters).startswith(arguments)
        for kind, of_kind in methods.items()
        for method, arguments in of_kind.items()
    )
    if alike and known[0] <= release < known[1]:
        return None
    return f"sgang does not know the loop of {name} {version}"


def plain_settings(prefix: str, values: Mapping[str, Any]) -> dict[str, str]:
    """Those whose text is the same in every process."""
    texts = {f"{prefix}{key}": repr(value) for key, value in values.items()}
    return {key: text for key, text in texts.items() if " at 0x" not in text}


def data_marks(dataset: Any, depth: int = 3) -> str:
    """Differs between most data sets, such as the folds of one. It reads no sample."""
    if isinstance(dataset, torch.Tensor):
        return str(digest([sample(dataset)]))
    if isinstance(dataset, (str, bytes, int, float)):
        return repr(dataset)[:200]
    if hasattr(dataset, "__array__") and hasattr(dataset, "flat"):
        return repr(dataset.flat[:32].tolist())
    if is_a(dataset, "DatasetInfoMixin") and not hasattr(dataset, "_data"):
        return repr((dataset.info.dataset_name, dataset.config_name, str(dataset.split)))
    if is_a(dataset, "DatasetInfoMixin"):
        tables = [table for table in (dataset._data, dataset._indices) if table is not None]
        return repr([table.slice(0, 2).to_pydict() for table in tables])
    if depth == 0:
        return type(dataset).__name__
    if isinstance(dataset, (list, tuple, range)):
        parts = list(dataset[:: max(len(dataset) // 32, 1)])
    else:
        values = dataset if isinstance(dataset, dict) else getattr(dataset, "__dict__", {})
        # Other text may be an id that each process draws anew.
        parts = [
            value
            for key, value in itertools.islice(values.items(), 32)
            if not isinstance(value, str) or re.search("split|fold|path|root|dir|file", str(key))
        ]
    return repr([data_marks(part, depth - 1) for part in parts])


def give_way(keeper: Keeper, error: Exception) -> None:
    keeper.agent.say(f"rescue is off for this loop: {cause_of(error)}", on_any_rank=True)
    keeper.agent.tell("quit")
    keeper.close()
