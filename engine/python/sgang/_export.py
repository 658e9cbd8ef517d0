"""What a checkpoint must carry for `sgang checkpoint export`, which runs without Python.

That is the files that the model's library wants, and a plan: which tensor of the state_dict() goes
into which file of weights, under what name. engine/checkpoint/export.cpp follows it.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import json
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sgang._codec import fingerprints, identity

_PLAN = "sgang-export.json"
_OWN_SAVE = "call its save_pretrained() after the loop"
# Gives the fingerprints by which an export tells that a tensor of an adapter's base is unchanged.
_Prints = Callable[[Tensor], list[str]]


class _RefusalError(Exception):
    """No folder would load as this model."""


def export_keys(model: nn.Module, prints: _Prints = fingerprints) -> dict[str, str]:
    """Keys for sgang_run_set(), for the model as the user gave it, before any state is loaded."""
    try:
        with _uncompiled(model) as plain, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            files = _files(plain, prints)
    except _RefusalError as refusal:
        files = {_PLAN: json.dumps({"refusal": str(refusal)})}
    except Exception as error:
        # Another release of the model's library must not keep it from being trained.
        reason = f"its library did not say how it is saved ({error!r}); {_OWN_SAVE}"
        files = {_PLAN: json.dumps({"refusal": reason})}
    return {f"file.{name}": text for name, text in files.items()}


def _unwrap(module: Any) -> Any:
    while "_orig_mod" in module._modules:
        module = module._orig_mod
    return module


@contextlib.contextmanager
def _uncompiled(model: nn.Module) -> Iterator[Any]:
    """The model without torch.compile()'s wrappers, which change its names."""
    wrapped = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is not None and _unwrap(child) is not child
    ]
    for parent, name, child in wrapped:
        parent._modules[name] = _unwrap(child)
    try:
        yield _unwrap(model)
    finally:
        for parent, name, child in wrapped:
            parent._modules[name] = child


def _is_a(model: Any, module: str, kind: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), kind, ()))


def _files(model: Any, prints: _Prints) -> dict[str, str]:
    if _is_a(model, "peft.peft_model", "PeftModel"):
        return _adapter_files(model, model.get_base_model(), model.active_adapters, "", prints)
    if not _is_a(model, "transformers.modeling_utils", "PreTrainedModel"):
        return {}
    if getattr(model, "_hf_peft_config_loaded", False):
        return _adapter_files(model, model, model.active_adapters(), "base_model.model.", prints)
    return _transformers_files(model)


def _weights(model: nn.Module) -> dict[str, Tensor]:
    found = model.state_dict(keep_vars=True)
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def _transformers_files(model: Any) -> dict[str, str]:
    if getattr(model, "hf_quantizer", None) is not None:
        raise _RefusalError(f"it is quantized; {_OWN_SAVE}")
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    setattr(config, "dtype" if hasattr(config, "dtype") else "torch_dtype", model.dtype)
    weights = _weights(model)
    _require_described(model, config, weights)

    files = _own_code(model, config)
    files["config.json"] = config.to_json_string()
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    saved = _without_tied(model, weights)
    plan = {
        "files": {"model.safetensors": _published_names(model, saved)},
        "left_out": {name: [] for name in weights if name not in saved},
    }
    return {**files, _PLAN: json.dumps(plan)}


def _require_described(model: Any, config: Any, weights: dict[str, Tensor]) -> None:
    """from_pretrained() builds what the config describes, and not a head that was swapped in."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            built = _weights(type(model)(copy.deepcopy(config)))
    except Exception:
        # A subclass may want more arguments, which its user then gives to from_pretrained().
        return
    for name in (*weights, *built):
        if name not in weights or name not in built or weights[name].shape != built[name].shape:
            raise _RefusalError(f"its config describes another model, which differs in {name}")


def _own_code(model: Any, config: Any) -> dict[str, str]:
    """The sources of a model loaded with trust_remote_code. This names them in `config`."""
    if getattr(model, "_auto_class", None) is None:
        return {}
    save = importlib.import_module("transformers.dynamic_module_utils").custom_object_save
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder, config=config)
        if getattr(config, "_auto_class", None) is not None:
            save(model.config, folder, config=config)
        return {path.name: path.read_text("utf-8") for path in Path(folder).glob("*.py")}


def _without_tied(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Less the names that from_pretrained() ties to others by itself."""
    tied = getattr(model, "all_tied_weights_keys", None)
    if tied is None:
        # Before transformers 5 they were patterns.
        ties = getattr(model.config, "tie_word_embeddings", False)
        patterns = (getattr(model, "_tied_weights_keys", None) or []) if ties else []
        tied = {name for name in weights if any(re.search(each, name) for each in patterns)}
    kept = {identity(tensor) for name, tensor in weights.items() if name not in tied}
    return {
        name: tensor
        for name, tensor in weights.items()
        if name not in tied or identity(tensor) not in kept
    }


def _published_names(model: Any, weights: dict[str, Tensor]) -> dict[str, str]:
    """The names that save_pretrained() gives, which other programs expect, with the model's own.

    Where it would also cut or join tensors, all keep their own, which from_pretrained() takes too.
    """
    own = {name: name for name in weights}
    loading = sys.modules.get("transformers.core_model_loading")
    if not hasattr(loading, "revert_weight_conversion"):
        return own
    empty = {name: torch.empty_like(tensor, device="meta") for name, tensor in weights.items()}
    sources = {id(tensor): name for name, tensor in empty.items()}
    renamed = loading.revert_weight_conversion(model, dict(empty))  # type: ignore[union-attr]
    if sorted(map(id, renamed.values())) != sorted(sources):
        return own
    return {name: sources[id(tensor)] for name, tensor in renamed.items()}


def _adapter_files(
    model: Any, base: Any, active: list[str], prefix: str, prints: _Prints
) -> dict[str, str]:
    """The active adapter, and each of the others in a folder of its name."""
    if len(active) != 1:
        raise _RefusalError(f"it has {len(active)} active adapters, and a folder has one")
    weights = _weights(model)
    files, tensors = {}, {}
    for adapter, config in model.peft_config.items():
        if adapter != active[0] and not re.fullmatch(r"\w[\w .-]*", adapter):
            raise _RefusalError(f"the adapter {adapter!r} cannot name a folder")
        folder = "" if adapter == active[0] else f"{adapter}/"
        names = _adapter_names(model, base, adapter, weights)
        files[f"{folder}adapter_config.json"] = _adapter_config(config, base)
        tensors[f"{folder}adapter_model.safetensors"] = {
            prefix + name: source for name, source in names.items()
        }

    # Whatever of the base turns out to have been trained is exported with the adapter.
    sources = {source for names in tensors.values() for source in names.values()}
    known: dict[object, list[str]] = {identity(weights[source]): [] for source in sources}
    for tensor in weights.values():
        if identity(tensor) not in known:
            known[identity(tensor)] = prints(tensor)
    rest = {name: known[identity(each)] for name, each in weights.items() if name not in sources}
    return {**files, _PLAN: json.dumps({"files": tensors, "left_out": rest, "prefix": prefix})}


def _adapter_names(
    model: Any, base: Any, adapter: str, weights: dict[str, Tensor]
) -> dict[str, str]:
    """PEFT's name for each tensor that it would save, with the model's own."""
    devices = [] if not torch.cuda.is_initialized() else [torch.cuda.current_device()]
    # A prompt encoder is run, and may have dropout.
    with torch.no_grad(), torch.random.fork_rng(devices=devices):
        saved = importlib.import_module("peft").get_peft_model_state_dict(
            model, adapter_name=adapter, save_embedding_layers=_is_resized(base)
        )
    sources = {identity(tensor): name for name, tensor in reversed(weights.items())}
    prompt = f"prompt_encoder.{adapter}."
    plain_prompt = [name for name in weights if name.startswith(prompt)] == [
        table := prompt + "embedding.weight"
    ]
    names = {}
    for name, tensor in saved.items():
        if identity(tensor) in sources:
            names[name] = sources[identity(tensor)]
        elif plain_prompt and torch.equal(tensor.cpu(), weights[table].cpu()):
            names[name] = table
        else:
            raise _RefusalError(f"PEFT computes {name} as it saves this model; {_OWN_SAVE}")
    return names


def _is_resized(base: Any) -> bool:
    """Whether tokens were added. PEFT's own test would wait for a hub that a node may not reach."""
    if not getattr(base, "name_or_path", None):
        return False
    try:
        original = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
    except OSError:
        # The embeddings are large, but never wrong to have.
        return True
    configs = [getattr(each, "text_config", each) for each in (original, base.config)]
    return len({getattr(each, "vocab_size", None) for each in configs}) > 1


def _adapter_config(config: Any, base: Any) -> str:
    config = copy.deepcopy(config)
    config.inference_mode = True
    if config.base_model_name_or_path is None:
        config.base_model_name_or_path = getattr(base, "name_or_path", None) or None
    # Without a task, this is how AutoPeftModel finds the base's class.
    kind = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else kind)
        return Path(folder, "adapter_config.json").read_text("utf-8").replace("_orig_mod.", "")
