"""Hands a launcher that is starting to sgang, which decides what becomes of it.

This runs before every Python program of a rank, so it imports nothing that is not loaded already.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, NoReturn

SCRIPTS = ("torchrun", "accelerate", "accelerate-launch", "deepspeed", "ds", "horovodrun")
MODULES = (
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
    "deepspeed.launcher.runner",
    "horovod.runner.launch",
)
# Every launcher that is built on torchrun starts its workers through this module's launch_agent.
TORCH_LAUNCHER = "torch.distributed.launcher.api"


def watch() -> None:
    if os.environ.get("SGANG_TORCHRUN") == "worker":
        del os.environ["SGANG_TORCHRUN"]
        sys.meta_path.insert(0, AfterImport(TORCH_LAUNCHER, become_worker))
    elif "SGANG_LAUNCH_CONTEXT" in os.environ and can_run_sgang():
        if starts_launcher():
            execute([*sgang(), sys.executable, *command_line()[1:]])
        if os.environ.get("SGANG_TORCHRUN") == "ask":
            sys.meta_path.insert(0, AfterImport(TORCH_LAUNCHER, ask_sgang))


def can_run_sgang() -> bool:
    """Not in a container that the rank's command has entered by itself."""
    mounts = os.environ.get("SGANG_MOUNT_NAMESPACE")
    return os.path.exists("/proc/self/ns/mnt") and os.readlink("/proc/self/ns/mnt") == mounts


def sgang() -> list[str]:
    return [*os.environ["SGANG_PROGRAM"].split("\n"), "intercept"]


def command_line() -> list[str]:
    with open("/proc/self/cmdline", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]


def starts_launcher() -> bool:
    arguments = getattr(sys, "argv", [""])
    if arguments[0] == "-m":
        return command_line()[-len(arguments)].endswith(MODULES)
    return os.path.basename(arguments[0]) in SCRIPTS


def execute(command: list[str]) -> NoReturn:
    import signal

    # Python has set these to be ignored, which another program would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    sys.stderr.flush()
    os.execvp(command[0], command)


class AfterImport:
    """Changes a module once the program has imported it."""

    def __init__(self, name: str, change: Callable[[Any], None]) -> None:
        self.name = name
        self.change = change

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name:
            return None
        from importlib.util import find_spec

        sys.meta_path.remove(self)
        spec = find_spec(name)
        if spec is None:
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run(module)
            if module.__name__ == name:
                self.change(module)

        loader.exec_module = exec_module
        return spec


def become_worker(api: Any) -> None:
    """sgang has given this process a rank, and the launcher has worked out the rest."""

    def launch_agent(config: Any, program: str, arguments: list[Any], **_: Any) -> None:
        rank = os.environ["LOCAL_RANK"]
        execute([program, *(str(word).replace("${local_rank}", rank) for word in arguments)])

    api.launch_agent = launch_agent


def ask_sgang(api: Any) -> None:
    """For a launcher that sgang does not know, such as `tune run`: it becomes a torchrun line."""
    original = api.launch_agent

    def launch_agent(config: Any, program: Any, arguments: list[Any], **more: Any) -> Any:
        if not isinstance(program, str):
            return original(config, program, arguments, **more)
        import subprocess

        torchrun = [sys.executable, "-m", "torch.distributed.run", *torchrun_options(config)]
        status = subprocess.call([*sgang(), *torchrun, program, *map(str, arguments)])
        if status != 0:
            sys.exit(status if status > 0 else 128 - status)
        return {}

    api.launch_agent = launch_agent


def torchrun_options(config: Any) -> list[str]:
    options = {
        "nnodes": f"{config.min_nodes}:{config.max_nodes}",
        "nproc_per_node": config.nproc_per_node,
        "node_rank": config.rdzv_configs.get("rank", 0),
        "rdzv_backend": config.rdzv_backend,
        "rdzv_endpoint": config.rdzv_endpoint,
        "rdzv_id": config.run_id,
        "max_restarts": config.max_restarts,
        "role": config.role,
    }
    return [*(f"--{name}={value}" for name, value in options.items()), "--no_python"]
