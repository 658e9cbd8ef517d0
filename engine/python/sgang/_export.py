"""What a checkpoint must carry for `sgang checkpoint export`, which runs without Python."""

from __future__ import annotations

from typing import Any

from torch import nn


def export_keys(model: nn.Module) -> dict[str, str]:
    """Keys for sgang_run_set(), for the model as the user gave it."""
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "to_json_string"):
        return {}
    return {"file.config.json": config.to_json_string()}
