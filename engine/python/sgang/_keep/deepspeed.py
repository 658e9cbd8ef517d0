"""The state of a DeepSpeed engine, as each rank has it. Its own saving needs all the ranks."""

from __future__ import annotations

import copy
import json
import math
from typing import Any

from torch import Tensor

from sgang._keep.items import Item, Scheduler
from sgang._keep.models import Model, Optimizer, is_a
from sgang._keep.tensors import Piece
from sgang._keep.values import UnsupportedError

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps", "_step_applied")
_SCALING = ("overflow", "cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_RESULT_KEYS = (
    *("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    *("optimizer", "scheduler", "fp16", "bf16"),
)


def is_engine(value: Any) -> bool:
    return is_a(value, "DeepSpeedEngine")


class _Weights(Model):
    def _piece(self, weight: Tensor) -> Piece:
        part = getattr(weight, "ds_tensor", None)
        if part is None:
            return Piece(weight.data)
        # Under stage 3 each rank has an equal run, and the last are padded.
        held: Any = weight
        shape = tuple(held.ds_shape)
        first = min(held.ds_process_group.rank() * part.numel(), math.prod(shape))
        return Piece(part.data.view(-1)[: math.prod(shape) - first], shape, first)

    def watchable(self) -> list[tuple[str, Tensor]]:
        return [(name, getattr(each, "ds_tensor", each)) for name, each in super().watchable()]


class _Masters(Optimizer):
    def __init__(self, name: str, engine: Any, models: list[Model]) -> None:
        self._flat = getattr(engine.optimizer, "fp32_partitioned_groups_flat", None)
        super().__init__(name, getattr(engine.optimizer, "optimizer", engine.optimizer), models)

    def optimized(self) -> list[Tensor]:
        # Stage 3 puts them in the groups only while it updates them.
        return super().optimized() if self._flat is None else list(self._flat)


class Engine(Item):
    def __init__(self, name: str, engine: Any, exported: bool) -> None:
        if is_a(engine, "PipelineEngine") or getattr(engine.optimizer, "swap_optimizer", False):
            raise UnsupportedError("DeepSpeed's pipelines and its offloading to NVMe are not kept")
        self._name, self.engine = name, engine
        self.sharded = engine.zero_optimization_stage() > 0
        self.portable = not self.sharded
        self.model = _Weights("" if exported else name, engine.module)
        self.optimizer = _Masters(f"{name} optimizer", engine, [self.model])
        scheduler = engine.lr_scheduler
        self._scheduler = scheduler and Scheduler(f"{name} scheduler", scheduler)

    def settings(self) -> dict[str, str]:
        config = self.engine._config._param_dict
        found = {
            f"{self._name}.{key}": json.dumps(config[key], default=str, sort_keys=True)
            for key in _RESULT_KEYS
            if key in config
        }
        return found | {f"{self._name}.stage": str(self.engine.zero_optimization_stage())}

    def _holders(self) -> list[tuple[Any, tuple[str, ...]]]:
        optimizer = self.engine.optimizer
        scaling = [
            optimizer,
            *(vars(optimizer).get(k) for k in ("loss_scaler", "loss_scale_config")),
        ]
        return [
            (self.engine, _COUNTERS),
            *((each, _SCALING) for each in scaling if each is not None),
        ]

    def small(self) -> Any:
        counters = [
            {key: vars(holder)[key] for key in keys if key in vars(holder)}
            for holder, keys in self._holders()
        ]
        return counters, self._scheduler and self._scheduler.small()

    def load_small(self, state: Any) -> None:
        counters, schedule = state
        for (holder, _), values in zip(self._holders(), counters):
            vars(holder).update(values)
        if self._scheduler:
            self._scheduler.load_small(schedule)

    def after_update(self) -> Any:
        return copy.deepcopy(self.small())

    def load_after_update(self, state: Any) -> None:
        self.load_small(state)

    def loaded(self) -> None:
        if self.engine.zero_optimization_stage() == 3:
            # The small weights stay gathered from step to step.
            self.engine.optimizer.checkpoint_event_prologue()
            self.engine.optimizer.checkpoint_event_epilogue()
