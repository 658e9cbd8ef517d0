"""The state of models and optimizers."""

from __future__ import annotations

import copy as copying
from typing import Any

import torch
from torch import Tensor, nn

from sgang._keep.items import Item
from sgang._keep.tensors import WEIGHTS, Copy, Piece, digest, piece_of, sample
from sgang._keep.values import UnsupportedError, decode, encode

# A smaller buffer is likely to be a running statistic, which each rank has its own of.
_LARGE_BUFFER = 2**14
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def is_a(value: Any, name: str) -> bool:
    """Without importing the class."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def unwrapped(model: Any) -> nn.Module:
    while True:
        if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model._orig_mod
        else:
            return model


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPERS)


def structure(model: nn.Module) -> dict[str, str]:
    """Equal for a model however it has been wrapped or sharded."""
    model = unwrapped(model)
    shapes = [
        (_plain(name), tuple(getattr(weight, "ds_shape", weight.shape)), weight.dtype)
        for name, weight in model.named_parameters()
    ]
    # Such as a rate of dropout.
    layers = [
        (type(module).__name__, module.extra_repr())
        for module in model.modules()
        if type(module).__module__.startswith("torch.nn.modules") and not module._parameters
    ]
    return {"weights": repr(shapes), "layers": repr(layers)}


class Model(Item):
    def __init__(self, name: str, model: nn.Module) -> None:
        """The weights of the one with no `name` are what an export has."""
        self._name = name or "the model"
        self._prefix = f"{name}/" if name else WEIGHTS
        self.module = unwrapped(model)
        self._modules = list(self.module.modules())
        for module in self._modules:
            if is_a(module, "FullyShardedDataParallel"):
                raise UnsupportedError("it is under FSDP 1; use fully_shard")
            if is_a(module, "FSDPModule"):
                module.reshard()
        # FSDP puts others in their place during a step.
        self.weights: dict[str, Tensor] = {}
        self.aliases: dict[str, str] = {}
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        self._large_buffers: dict[str, tuple[nn.Module, str]] = {}
        self._find_tensors()
        self._with_extra_state = [
            module
            for module in self._modules
            if type(module).get_extra_state is not nn.Module.get_extra_state
        ]
        pieces = [self._piece(weight) for weight in self.weights.values()]
        self.sharded = any(piece.shape is not None or piece.scattered for piece in pieces)
        self.portable = not any(piece.scattered for piece in pieces)
        self._base = self._find_base()

    def _find_tensors(self) -> None:
        first_names: dict[int, str] = {}
        for path, module in self.module.named_modules(remove_duplicate=False):
            for key, weight in module._parameters.items():
                if weight is None:
                    continue
                if nn.parameter.is_lazy(weight):
                    raise UnsupportedError("it has a lazy layer that has not yet been run")
                name = self._prefix + _plain(f"{path}.{key}")
                if first_names.setdefault(id(weight), name) == name:
                    self.weights[name] = weight
                else:
                    self.aliases[name] = first_names[id(weight)]
            for key, buffer in module._buffers.items():
                if buffer is not None and key not in module._non_persistent_buffers_set:
                    large = buffer.numel() >= _LARGE_BUFFER or hasattr(buffer, "_local_tensor")
                    buffers = self._large_buffers if large else self._buffers
                    buffers[self._prefix + _plain(f"{path}.{key}")] = module, key

    def _find_base(self) -> dict[str, int]:
        """An adapter's base is large, and the script loads it again anyway."""
        if not any(
            "peft_config" in vars(module) or is_a(module, "PeftModel") for module in self._modules
        ) or not any(vars(module).get("name_or_path") for module in self._modules):
            return {}
        frozen = {n: w for n, w in self.weights.items() if not w.requires_grad}
        return {} if self.sharded else {name: self._mark(weight) for name, weight in frozen.items()}

    def _mark(self, weight: Tensor) -> int:
        return digest([sample(weight.data)])

    def _piece(self, weight: Tensor) -> Piece:
        return piece_of(weight)

    def settings(self) -> dict[str, str]:
        found = {f"the {key} of {self._name}": text for key, text in structure(self.module).items()}
        return found | ({f"the base of {self._name}": repr(self._base)} if self._base else {})

    def after_forward(self) -> Any:
        if not self._buffers and not self._with_extra_state:
            return None
        # One tensor for each type, so that a GPU is waited for once.
        by_type: dict[torch.dtype, list[Tensor]] = {}
        shapes = []
        for module, key in self._buffers.values():
            buffer: Any = module._buffers[key]
            by_type.setdefault(buffer.dtype, []).append(buffer.detach().reshape(-1))
            shapes.append(tuple(buffer.shape))
        values = encode({kind: torch.cat(parts) for kind, parts in by_type.items()})
        return values, shapes, [module.get_extra_state() for module in self._with_extra_state]

    def load_after_forward(self, state: Any) -> None:
        content, shapes, extra = state
        values = decode(content)
        for (module, key), shape in zip(self._buffers.values(), shapes):
            buffer: Any = module._buffers[key]
            count = torch.Size(shape).numel()
            saved, values[buffer.dtype] = values[buffer.dtype][:count], values[buffer.dtype][count:]
            if buffer.shape == shape:
                buffer.data.copy_(saved.view(shape))
            else:
                buffer.data = saved.view(shape).to(buffer.device, copy=True)
        for module, each in zip(self._with_extra_state, extra):
            module.set_extra_state(each)

    def small(self) -> Any:
        modes = bytes([module.training for module in self._modules])
        trained = bytes([weight.requires_grad for weight in self.weights.values()])
        return modes, trained, self.after_forward()

    def load_small(self, state: Any) -> None:
        modes, trained, buffers = state
        for module, mode in zip(self._modules, modes):
            module.training = bool(mode)
        for weight, flag in zip(self.weights.values(), trained):
            if weight.requires_grad != bool(flag):
                weight.requires_grad_(bool(flag))
        if buffers is not None:
            self.load_after_forward(buffers)

    def large(self) -> dict[str, Piece]:
        pieces = {
            name: self._piece(weight)
            for name, weight in self.weights.items()
            if name not in self._base
        }
        return pieces | self._pieces_of(self._large_buffers)

    def watchable(self) -> list[tuple[str, Tensor]]:
        buffers = self._large_buffers.items()
        found = [(name, module._buffers[key]) for name, (module, key) in buffers]
        return [*self.weights.items(), *found]

    def only_exported(self) -> dict[str, Piece]:
        return self._pieces_of(self._buffers)

    def _pieces_of(self, buffers: dict[str, tuple[nn.Module, str]]) -> dict[str, Piece]:
        return {name: piece_of(module._buffers[key]) for name, (module, key) in buffers.items()}

    def describe(self) -> Any:
        self._base = {
            name: mark
            for name, mark in self._base.items()
            if not self.weights[name].requires_grad and mark == self._mark(self.weights[name])
        }
        return list(self._base)

    def prepare(self, description: Any, copy: Copy) -> None:
        self._base = {name: self._base[name] for name in description}


class Optimizer(Item):
    """It reads `state` itself, since state_dict() may need other ranks, and loading casts."""

    def __init__(self, name: str, optimizer: Any, models: list[Model]) -> None:
        self._name, self.optimizer = name, optimizer
        self._names = {id(weight): key for model in models for key, weight in model.weights.items()}
        self._weights = {key: weight for model in models for key, weight in model.weights.items()}
        self.fixed: set[str] = set()  # the settings that are not loaded
        self._loose: dict[str, Tensor] = {}
        for weight in self.optimized():
            if id(weight) not in self._names:
                key = self._names[id(weight)] = f"{name}/weight {len(self._loose)}"
                self._loose[key] = self._weights[key] = weight
        self.sharded = any(hasattr(weight, "_local_tensor") for weight in self._loose.values())

    def optimized(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def settings(self) -> dict[str, str]:
        found = {self._name: type(self.optimizer).__name__}
        for number, group in enumerate(self.optimizer.param_groups):
            # A scheduler has already changed the others.
            scheduled = {"lr", "momentum", "betas"} if "initial_lr" in group else set()
            for key, value in group.items():
                if key not in ("params", "param_names", "step", *scheduled):
                    found[f"{self._name}.{number}.{key}"] = repr(value)
        return found

    def small(self) -> Any:
        return [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in self.optimizer.param_groups
        ]

    def load_small(self, state: Any) -> None:
        for number, (group, saved) in enumerate(zip(self.optimizer.param_groups, state)):
            for key, value in saved.items():
                if f"{self._name}.{number}.{key}" in self.fixed:
                    continue
                # A compiled or captured step reads the tensor that is there.
                if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                    group[key].data.copy_(value)
                else:
                    group[key] = value

    def after_update(self) -> Any:
        return [
            {key: each.clone() if isinstance(each, Tensor) else each for key, each in group.items()}
            for group in self.small()
        ]

    def load_after_update(self, state: Any) -> None:
        self.load_small(state)

    def _name_of(self, key: Any) -> str:
        if isinstance(key, str):
            return f"'{key}"
        if id(key) not in self._names:
            raise UnsupportedError("its optimizer has a parameter that was made during training")
        return self._names[id(key)]

    def _slots(self) -> list[tuple[str, Any]]:
        return [(self._name_of(key), slots) for key, slots in list(self.optimizer.state.items())]

    def large(self) -> dict[str, Piece]:
        pieces = {name: piece_of(weight) for name, weight in self._loose.items()}
        for name, slots in self._slots():
            for slot, value in slots.items() if isinstance(slots, dict) else ():
                if isinstance(value, Tensor):
                    pieces[f"{self._name}/{slot}/{name}"] = piece_of(value)
        return pieces

    def describe(self) -> Any:
        def of_slots(name: str, slots: Any) -> Any:
            if not isinstance(slots, dict):
                return None, slots
            tensors = {slot: each for slot, each in slots.items() if isinstance(each, Tensor)}
            weight = self._weights.get(name)
            like_weight = {slot: _is_like(each, weight) for slot, each in tensors.items()}
            return like_weight, {slot: each for slot, each in slots.items() if slot not in tensors}

        groups = [
            [self._name_of(weight) for weight in group["params"]]
            for group in self.optimizer.param_groups
        ]
        slots = {name: of_slots(name, each) for name, each in self._slots()}
        return copying.deepcopy((groups, self.small(), slots))

    def prepare(self, description: Any, copy: Copy) -> None:
        groups, options, slots = description
        known = len(self.optimizer.param_groups)
        for names, more in zip(groups[known:], options[known:]):
            self.optimizer.add_param_group({**more, "params": [self._weights[n] for n in names]})
        state = self.optimizer.state
        for name, (tensors, others) in slots.items():
            key = name[1:] if name.startswith("'") else self._weights[name]
            if tensors is None:
                state[key] = others
                continue
            present = state.setdefault(key, {})
            present.update(others)
            for slot, like_weight in tensors.items():
                if like_weight is None:
                    present[slot] = copy.read(f"{self._name}/{slot}/{name}")
                elif not isinstance(present.get(slot), Tensor):
                    # A fused optimizer needs it laid out as the weight is.
                    present[slot] = torch.empty_like(key, dtype=like_weight, requires_grad=False)
        for key in [key for key in state if self._name_of(key) not in slots]:
            del state[key]


def _is_like(value: Tensor, weight: Tensor | None) -> torch.dtype | None:
    """Its type, if it is laid out as the weight is."""
    if (
        weight is not None
        and value.dim()
        and (value.shape, value.device)
        == (
            weight.shape,
            weight.device,
        )
    ):
        return value.dtype
    if hasattr(value, "_local_tensor"):
        raise UnsupportedError("its optimizer has sharded state that is not shaped as the weights")
    return None
