"""Sends the loops of Trainer and Lightning through sgang's rescue, once the program imports them.

This runs before every Python program of a rank, so it imports nothing that is not loaded already.
"""

from __future__ import annotations

import os
import sys

from _sgang_launchers import AfterImport, command_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SOCKET = "SGANG_RESCUE_SOCKET"
STANDBY = "SGANG_STANDBY"
# A module, its class and the method that has the loop, and the adapter for it.
LOOPS = (
    ("transformers.trainer", "Trainer", "train", "trainer"),
    ("lightning.pytorch.loops.fit_loop", "_FitLoop", "run", "lightning"),
    ("pytorch_lightning.loops.fit_loop", "_FitLoop", "run", "lightning"),
)
# What a standby process imports. Importing them does the same in any script.
LIBRARIES = frozenset(
    (
        *("numpy", "scipy", "pandas", "sklearn", "pyarrow", "sympy", "sgang"),
        *("torch", "torchvision", "torchaudio", "torchdata", "torchmetrics", "timm", "deepspeed"),
        *("transformers", "tokenizers", "accelerate", "peft", "datasets", "evaluate", "trl"),
        *("diffusers", "lightning", "lightning_fabric", "pytorch_lightning"),
    )
)


class Start:
    """How this process began, and its variables as it imported each library."""

    def __init__(self) -> None:
        self.command = command_line()
        self.directory = os.getcwd()
        self.environment = dict(os.environ)
        self.imports: dict[str, dict[str, str]] = {}

    def find_spec(self, name: str, *_: object) -> None:
        # An optional library is looked for long before it is imported, if it ever is.
        if name in LIBRARIES and name not in sys.modules:
            self.imports.pop(name, None)
            self.imports[name] = dict(os.environ)


start: Start | None = None
serve: Callable[[Start], None] | None = None


def watch() -> None:
    global start, serve
    if SOCKET not in os.environ or sys.hexversion < 0x03090000:
        return
    start = Start()
    sys.meta_path.insert(0, start)
    for module, *loop in LOOPS:
        sys.meta_path.insert(0, AfterImport(module, adapter_for(*loop)))
    if STANDBY in os.environ:
        serve = __import__("_sgang_standby").serve


def stand_by() -> None:
    """In a standby process, this returns only in the ranks that it forks."""
    if serve is not None and start is not None:
        serve(start)


def start_standby() -> None:
    from importlib.util import module_from_spec, spec_from_file_location

    # This folder is no longer on sys.path.
    path = os.path.join(os.path.dirname(__file__), "_sgang_standby.py")
    spec: Any = spec_from_file_location("_sgang_standby", path)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.spawn(start)


def adapter_for(kind: str, method: str, adapter: str) -> Callable[[Any], None]:
    def change(module: Any) -> None:
        import functools

        original = getattr(getattr(module, kind, None), method, None)
        if original is None:
            return

        @functools.wraps(original)
        def kept(*arguments: Any, **options: Any) -> Any:
            try:
                run = getattr(__import__(f"sgang._keep.{adapter}", fromlist=[method]), method)
            except Exception as error:
                sys.stderr.write(f"sgang: rescue is off for this loop: {error!r}\n")
                run = None
            if run is None:
                return original(*arguments, **options)
            return run(original, *arguments, **options)

        setattr(getattr(module, kind), method, kept)

    return change
