"""All that is kept for one loop."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from sgang._generators import is_own_generator
from sgang._keep import deepspeed, items
from sgang._keep.buckets import Buckets
from sgang._keep.loaders import Position
from sgang._keep.models import Model, Optimizer, is_a
from sgang._keep.patches import Patches
from sgang._keep.tensors import WEIGHTS, Copy, Layout, Piece, Sampler, checksum, digest, piece_of
from sgang._keep.values import UnsupportedError, decode, encode, memory_of

_DESCRIPTION = "description"
_WATCHED_PER_GROUP = 3
# Samples of large tensors, each with the name of its group.
Probe = list[tuple[str, Any]]


def is_scaler(value: Any) -> bool:
    return is_a(value, "GradScaler")


def _is_loader(value: Any) -> bool:
    is_value = isinstance(value, (Tensor, str)) or hasattr(value, "__array__")
    return hasattr(value, "__iter__") and not hasattr(value, "__next__") and not is_value


def _has_state(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _contents(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, (list, tuple)) else [value]


class State:
    def __init__(self) -> None:
        self.patches = Patches()
        self.items: list[items.Item] = []
        self.models: list[Model] = []
        self.optimizers: list[Optimizer] = []
        self.engines: list[deepspeed.Engine] = []
        self.positions: list[Position] = []
        self.scalers: list[Any] = []
        self.accelerators: list[Any] = []
        self.wrapped: list[nn.Module] = []  # the models as they were given
        self._randoms = items.Randoms()
        self._seen: list[Any] = []
        self._holders: list[items.Attributes] = []
        self._from_small: list[Tensor] = []  # the large tensors in the items' small state
        self._watched: list[tuple[str, Sampler]] | None = None

    def add(self, *objects: Any) -> None:
        """Raises UnsupportedError for an object whose state cannot be found."""
        kept = [
            one for each in objects for one in (each if type(each) in (list, tuple) else [each])
        ]
        for each in list(kept):
            if is_a(each, "Accelerator"):
                kept += [*each._models, *each._optimizers, *each._schedulers, each.scaler]
                kept += [*each._dataloaders, *each._custom_objects]
        # An optimizer's state goes by the models' names for their weights.
        for each in sorted(kept, key=lambda one: not isinstance(one, nn.Module)):
            if each is not None and not any(each is other for other in self._seen):
                self._seen.append(each)
                self._add(each)

    def _add(self, kept: Any) -> None:
        if deepspeed.is_engine(kept):
            self._add_engine(kept)
        elif isinstance(kept, nn.Module):
            self._add_model(kept)
        elif is_a(kept, "Accelerator"):
            self.accelerators.append(kept)
        elif is_a(kept, "AcceleratedOptimizer"):
            self.add(kept.optimizer, getattr(kept, "scaler", None))
        elif is_a(kept, "AcceleratedScheduler"):
            self.add(kept.scheduler)
        elif isinstance(kept, torch.optim.Optimizer):
            self._add_optimizer(kept)
        elif isinstance(kept, MutableMapping):
            self.items.append(items.Values(kept))
        elif is_own_generator(kept):
            self.items.append(items.Generator(kept))
        elif _is_loader(kept):
            self.add_loader(kept)
        elif _has_state(kept):
            schedules = hasattr(kept, "optimizer") and hasattr(kept, "step")
            kind = items.Scheduler if schedules else items.Stateful
            self.items.append(kind(f"{type(kept).__name__} {len(self.counted())}", kept))
            self.scalers += [kept] if is_scaler(kept) else []
        else:
            raise UnsupportedError(
                f"a {type(kept).__name__} has no state_dict(); put plain values in a dict"
            )

    def _add_engine(self, engine: Any) -> None:
        item = deepspeed.Engine(f"engine {len(self.engines)}", engine, exported=not self.models)
        self.engines.append(item)
        self.models.append(item.model)
        self.items += [item, item.model, item.optimizer]
        self._seen += [engine.module, engine.optimizer, item.optimizer.optimizer]
        self._seen += [engine.lr_scheduler, engine.client_optimizer]

    def _add_model(self, module: nn.Module) -> None:
        self.wrapped.append(module)
        if Buckets.matter_for(module):
            self.items.append(Buckets(module))
        model = Model(f"model {len(self.models)}" if self.models else "", module)
        if all(model.module is not other.module for other in self.models):
            self.models.append(model)
            self.items.append(model)

    def _add_optimizer(self, optimizer: Any) -> None:
        name = f"optimizer {len(self.optimizers)}"
        parts = [one for each in vars(optimizer).values() for one in _contents(each)]
        if any(isinstance(part, torch.optim.Optimizer) for part in parts):
            raise UnsupportedError(f"{type(optimizer).__name__} wraps another optimizer")
        self.optimizers.append(Optimizer(name, optimizer, self.models))
        self.items.append(self.optimizers[-1])

    def add_holder(self, attributes: items.Attributes) -> None:
        """Keeps them, and among them such things as a teacher or an average."""
        self.items.append(attributes)
        self._holders.append(attributes)
        for value in attributes.values().values():
            if _has_state(value) and self._is_unkept(value):
                self.add(value)

    def _is_unkept(self, value: Any) -> bool:
        if any(value is each for each in self._seen) or deepspeed.is_engine(value):
            return False
        if _is_loader(value) and _has_state(value) and not isinstance(value, nn.Module):
            return False
        known = {id(each) for model in self.models for each in model.weights.values()}
        if isinstance(value, nn.Module):
            return any(id(weight) not in known for weight in value.parameters())
        tensors = [each for each in _contents(value) if isinstance(each, Tensor)]
        return _has_state(value) or any(id(each) not in known for each in tensors)

    def require_all_kept(self) -> None:
        """A script may make more as its training begins, when the saved state has been loaded."""
        for attributes in self._holders:
            for name, value in attributes.unfit().items():
                if self._is_unkept(value):
                    raise UnsupportedError(f"{name} has state that cannot be kept")

    def add_loader(self, loader: Any, held: int = 0) -> Position:
        name = f"loader {len(self.positions)}" if self.positions else "the loader"
        self.positions.append(Position(name, loader, self.patches, held))
        return self.positions[-1]

    def is_sharded(self) -> bool:
        return any(item.sharded for item in self.items)

    def is_portable(self) -> bool:
        return all(item.portable for item in self.items)

    def settings(self) -> dict[str, str]:
        parts = [*self.items, *self.positions]
        found = {key: text for part in parts for key, text in part.settings().items()}
        return found | {
            "what is kept": repr([type(part).__name__ for part in parts if part.counts])
        }

    def keep_settings(self, keys: list[str]) -> None:
        """Loading is to leave these as they are now."""
        for optimizer in self.optimizers:
            optimizer.fixed = set(keys)

    def counted(self) -> list[items.Item]:
        """Those that are there on any number of ranks."""
        return [item for item in self.items if item.counts]

    def small(self, more: Any) -> bytes:
        self._from_small = []
        states = [item.small() for item in self.counted()]
        positions = [position.small() for position in self.positions]
        return encode((more, states, positions, self._randoms.small()), self._from_small)

    def read_small(self, content: bytes, copy: Copy) -> tuple[Any, list[Any], list[Any], Any]:
        return decode(content, lambda number: copy.read(f"value {number}"))  # type: ignore[no-any-return]

    def load_small(self, states: list[Any], random_states: Any) -> None:
        for item, state in zip(self.counted(), states):
            item.load_small(state)
        self._randoms.load_small(random_states)

    def branch_randomness(self, rank: int) -> None:
        self._randoms.randomness.branch(rank)

    def after_forward(self) -> dict[int, Any]:
        states = enumerate(item.after_forward() for item in self.counted())
        return {number: state for number, state in states if state is not None}

    def after_update(self) -> list[Any]:
        states = [(item, item.after_update()) for item in self.items]
        return [state for item, state in states if item.counts]

    def groups(self) -> dict[str, dict[str, Piece]]:
        """The large tensors, in groups that a script would change together."""
        optimized = {id(weight) for each in self.optimizers for weight in each.optimized()}
        groups: dict[str, dict[str, Piece]] = {"values": {}, "others": {}}
        for item in self.items:
            weights = getattr(item, "weights", None)
            for name, piece in item.large().items():
                if weights is None:
                    group = "others"
                else:
                    kind = "optimized" if id(weights.get(name)) in optimized else "other"
                    # The layers of a teacher or an average may be among the model's own.
                    top = "" if kind == "optimized" else name.partition(".")[0]
                    group = f"{kind} {name.partition('/')[0]} {top}"
                groups.setdefault(group, {})[name] = piece
        groups["values"] = {f"value {n}": piece_of(each) for n, each in enumerate(self._from_small)}
        return groups

    def large(self) -> dict[str, Piece]:
        return {name: piece for group in self.groups().values() for name, piece in group.items()}

    def size(self) -> int:
        tensors = [piece.values for piece in self.large().values()]
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    def digest(self) -> int:
        """Equal on ranks whose large tensors are."""
        return digest(checksum(piece.values) for piece in self.large().values())

    def probe(self, anew: bool = False) -> Probe:
        """A few values of each group, which tell whether the script has changed it by hand."""
        if self._watched is None or anew:
            by_name = {name: each for model in self.models for name, each in model.watchable()}
            groups = {
                group: _spread([by_name[name] for name in pieces if name in by_name])
                for group, pieces in self.groups().items()
            }
            self._watched = [(group, Sampler(each)) for group in groups for each in groups[group]]
        watched = self._watched + [("values", Sampler(each)) for each in _spread(self._from_small)]
        return [(group, take()) for group, take in watched]

    def layout(self, about: dict[str, Any], private: Any) -> Layout:
        """`about` is for sgang's commands, and `private` for the loop that resumes."""
        kinds = {type(item).__name__: item.describe() for item in self.items if not item.counts}
        descriptions = [item.describe() for item in self.counted()]
        content = bytearray(encode((private, descriptions, kinds)))
        pieces = self.large() | {_DESCRIPTION: Piece(torch.frombuffer(content, dtype=torch.uint8))}
        aliases = {}
        if self.models:
            pieces |= self.models[0].only_exported()
            aliases = {
                name: first for name, first in self.models[0].aliases.items() if first in pieces
            }
        return Layout(pieces, {**about, "aliases": aliases})

    @staticmethod
    def private_of(copy: Copy) -> Any:
        return _description(copy)[0]

    def load_large(
        self, copy: Copy, only: list[str] | None = None, on_all_ranks: bool = True
    ) -> None:
        if only is None:
            _, descriptions, kinds = _description(copy)
            for item, description in zip(self.counted(), descriptions):
                item.prepare(description, copy)
            for item in self.items:
                if not item.counts and type(item).__name__ in kinds:
                    item.prepare(kinds[type(item).__name__], copy)
        for group, pieces in self.groups().items():
            for name, piece in pieces.items() if only is None or group in only else ():
                if name in copy or name.startswith(WEIGHTS):
                    copy.fill(name, piece)
        for item in self.items if on_all_ranks else ():
            item.loaded()


def changed(before: Probe, now: Probe) -> list[str]:
    """The groups in which two probes differ."""
    pairs = zip(before, now)
    return list({old[0] for old, new in pairs if digest([old[1]]) != digest([new[1]])})


def is_optimized(group: str) -> bool:
    return group.startswith("optimized")


def _spread(tensors: list[Tensor]) -> list[Tensor]:
    return tensors[:: max(len(tensors) // _WATCHED_PER_GROUP, 1)][:_WATCHED_PER_GROUP]


def _description(copy: Copy) -> Any:
    content = copy.read(_DESCRIPTION)
    return decode(bytes(memory_of(content)))
