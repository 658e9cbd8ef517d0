"""A standby process has done a rank's imports, and forks a new rank whenever the agent asks.

It is started with the rank's own command line, and waits inside the start-up hook. A fork returns
from there, so that Python runs the script as it always does.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import socket
import sys
import tempfile
import threading
import time
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _sgang_rescue import Start

SOCKET = "SGANG_RESCUE_SOCKET"
STANDBY = "SGANG_STANDBY"
# Open once a GPU's driver has been initialized, which a fork would not survive.
GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")
OOM_SCORE = "/proc/self/oom_score_adj"
ATTEMPTS_TO_CALL = 200  # they take 20 s


def spawn(start: Start) -> None:
    import subprocess

    modules = list(sys.modules.copy())
    plan = [
        {
            "name": name,
            "file": getattr(sys.modules[name], "__file__", None),
            "environment": environment,
            "modules": [each for each in modules if each.startswith(f"{name}.")],
        }
        for name, environment in list(start.imports.items())
        if name in modules
    ]
    with contextlib.suppress(OSError), plan_file(plan) as file:
        subprocess.run(
            start.command,
            executable=sys.executable,
            cwd=start.directory,
            env={**start.environment, STANDBY: str(file.fileno())},
            pass_fds=[file.fileno()],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )


def plan_file(plan: list[dict[str, Any]]) -> IO[str]:
    file = tempfile.TemporaryFile("w+")  # noqa: SIM115
    json.dump(plan, file)
    file.seek(0)
    return file


def serve(start: Start) -> None:
    try:
        serve_until_forked(start)
    except BaseException:
        # It must never go on to run the script.
        os._exit(1)


def serve_until_forked(start: Start) -> None:
    del start.environment[STANDBY]
    with open(int(os.environ.pop(STANDBY))) as file:
        plan = json.load(file)
    # The script is not to find a child that it did not start.
    if os.fork() != 0:
        os._exit(0)
    os.setpgid(0, 0)
    agent = connect(os.environ[SOCKET])
    send(agent, request="standby")
    if b"error" in agent.recv(4096):
        os._exit(0)
    with open(OOM_SCORE) as file:
        usual_score = file.read()
    set_score("1000")
    import_all(plan, start, agent)
    hasten_rendezvous()
    gc.collect()
    gc.freeze()
    send(agent, request="ready")
    while True:
        changes, streams = receive(agent)
        reader, writer = os.pipe()
        between = os.fork()
        if between == 0:
            # The rank's parent is to be the agent, which takes in orphans.
            rank = os.fork()
            if rank == 0:
                break
            os.setpgid(rank, rank)
            os.write(writer, str(rank).encode())
            os._exit(0)
        for descriptor in (writer, *streams):
            os.close(descriptor)
        os.waitpid(between, 0)
        with open(reader) as file:
            send(agent, request="forked", pid=int(file.read()))
    agent.close()
    set_score(usual_score)
    for number, descriptor in enumerate(streams, 1):
        os.dup2(descriptor, number)
    for descriptor in (reader, writer, *streams):
        os.close(descriptor)
    changes["TORCHELASTIC_RESTART_COUNT"] = changes.get("SGANG_RESTART_COUNT", "0")
    # What a launcher has taken away stays away.
    changes = {name: value for name, value in changes.items() if name in start.environment}
    start.environment.update(changes)
    os.environ.update(changes)


def import_all(plan: list[dict[str, Any]], start: Start, agent: socket.socket) -> None:
    """Each library sees the variables that the script had set by then."""
    lasting = dict(start.environment)
    for number, library in enumerate(plan):
        during = {**library["environment"], "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        set_environment(during)
        module = importlib.import_module(library["name"])
        if getattr(module, "__file__", None) != library["file"]:
            raise ImportError("the script finds another copy of it")
        for name in library["modules"]:
            if name not in sys.modules and not name.endswith("__main__"):
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
        lasting.update({k: v for k, v in os.environ.items() if during.get(k) != v})
        start.imports[library["name"]] = library["environment"]
        if has_touched_gpu() or threading.active_count() > 1:
            agent.close()
            start_again(plan[:number], start)
    set_environment(lasting)
    sys.stdout.flush()
    sys.stderr.flush()


def hasten_rendezvous() -> None:
    """A rank that calls before rank 0 listens would sleep for half a second, and then for more."""
    module: Any = sys.modules.get("torch.distributed.rendezvous")
    create = getattr(module, "_create_c10d_store", None)
    if create is None:
        return

    def create_when_heard(hostname: str, port: int, rank: int, *more: Any, **options: Any) -> Any:
        for attempt in range(ATTEMPTS_TO_CALL if rank != 0 else 0):
            try:
                socket.create_connection((hostname, port), 1).close()
            except ConnectionRefusedError:
                time.sleep(0.001 * (attempt + 1))
                continue
            except OSError:
                pass
            break
        return create(hostname, port, rank, *more, **options)

    module._create_c10d_store = create_when_heard


def start_again(plan: list[dict[str, Any]], start: Start) -> None:
    if not plan:
        raise ImportError("nothing can be imported ahead")
    file = plan_file(plan)
    os.set_inheritable(file.fileno(), True)
    os.execve(sys.executable, start.command, {**start.environment, STANDBY: str(file.fileno())})


def has_touched_gpu() -> bool:
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}") in GPU_DEVICES:
                return True
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.cuda.is_initialized())


def set_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


def set_score(score: str) -> None:
    with contextlib.suppress(OSError), open(OOM_SCORE, "w") as file:
        file.write(score)


def connect(path: str) -> socket.socket:
    agent = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    directory = os.open(os.path.dirname(path), os.O_RDONLY)
    agent.connect(f"/proc/self/fd/{directory}/{os.path.basename(path)}")
    os.close(directory)
    return agent


def send(agent: socket.socket, **message: object) -> None:
    agent.sendall(json.dumps(message).encode() + b"\n")


def receive(agent: socket.socket) -> tuple[dict[str, str], list[int]]:
    text = b""
    streams: list[int] = []
    while not text.endswith(b"\n"):
        data, descriptors, *_ = socket.recv_fds(agent, 1 << 16, 2)
        if not data:
            raise EOFError
        text, streams = text + data, [*streams, *descriptors]
    return json.loads(text)["environment"], streams
