"""Puts sgang's C libraries into the wheel: from the tree that SGANG_BUILD names, or newly built."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARIES = ("libsgang.so.1", "libsgang_alone.so.1", "sgang/libsgang_cuda.so")
NEEDS = (
    "building sgang needs CMake 3.25, a C++20 compiler, pkg-config, fmt, ISA-L, libsodium, "
    "nlohmann-json, protozero, utfcpp and xxHash. On Debian: apt install g++ cmake pkg-config "
    "libfmt-dev libisal-dev libsodium-dev nlohmann-json3-dev libprotozero-dev libutfcpp-dev "
    "libxxhash-dev, and for more than one rank, libucx-dev libpmix-dev"
)


def build(source: str, tree: Path) -> None:
    configure = ["cmake", "-S", source, "-B", str(tree), "-DSGANG_LIBRARY_ONLY=ON"]
    if not shutil.which("cmake") or subprocess.run(configure).returncode != 0:
        raise RuntimeError(NEEDS)
    jobs = str(min(len(os.sched_getaffinity(0)), 8))
    subprocess.run(["cmake", "--build", tree, "-j", jobs, "--target", "libraries"], check=True)


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        self.scratch = tempfile.TemporaryDirectory()
        tree = Path(os.environ.get("SGANG_BUILD") or self.scratch.name).absolute()
        if not os.environ.get("SGANG_BUILD"):
            build(self.root, tree)
        files = {name: path for name in LIBRARIES if (path := tree / "lib" / name).exists()}
        # So that the library that runs alone needs nothing but the C++ runtime.
        linked = subprocess.check_output(["ldd", tree / "lib" / LIBRARIES[1]], text=True)
        for name, found in re.findall(r"(lib(?:fmt|isal|sodium|xxhash)\.so\S*) => (/\S+)", linked):
            files[name] = Path(found)
        for name, path in files.items():
            build_data["force_include"][str(path.resolve())] = f"sgang/lib/{name}"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
