"""Puts an installation of sgang into the wheel, with the package's folder as its prefix.

That is the tree that SGANG_PORTABLE_TREE names, or comes from the build that SGANG_BUILD names, or
is newly built.
"""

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

NEEDS = (
    "building sgang needs CMake 3.25, a C++20 compiler, pkg-config, fmt, ISA-L, libsodium, "
    "nlohmann-json, protozero, utfcpp and xxHash. On Debian: apt install g++ cmake pkg-config "
    "libfmt-dev libisal-dev libsodium-dev nlohmann-json3-dev libprotozero-dev libutfcpp-dev "
    "libxxhash-dev. docs/install.md lists what the command and the other parts need. "
    "The wheel needs none of this."
)


def build(source: str, tree: Path) -> None:
    configure = ["cmake", "-S", source, "-B", str(tree), "-DSGANG_TESTS=OFF"]
    if not shutil.which("cmake") or subprocess.run(configure).returncode != 0:
        raise RuntimeError(NEEDS)
    jobs = str(min(len(os.sched_getaffinity(0)), 8))
    subprocess.run(["cmake", "--build", tree, "-j", jobs, "--target", "programs"], check=True)


def install(tree: Path, prefix: Path) -> None:
    for component in ("main", "alone"):
        options = ("--component", component, "--prefix", str(prefix), "--strip")
        subprocess.run(["cmake", "--install", tree, *options], check=True)
    alone = prefix / "lib/libsgang_alone.so.1"
    if not alone.exists():
        raise RuntimeError(NEEDS)
    # So that the library that runs alone needs nothing but the C++ runtime.
    linked = subprocess.check_output(["ldd", alone], text=True)
    for name, found in re.findall(r"(lib(?:fmt|isal|sodium|xxhash)\.so\S*) => (/\S+)", linked):
        shutil.copyfile(found, prefix / "lib" / name)


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        self.scratch = tempfile.TemporaryDirectory()
        if portable := os.environ.get("SGANG_PORTABLE_TREE"):
            prefix, platform = Path(portable).absolute(), "manylinux_2_28_x86_64"
        else:
            tree = Path(os.environ.get("SGANG_BUILD") or f"{self.scratch.name}/build").absolute()
            if not os.environ.get("SGANG_BUILD"):
                build(self.root, tree)
            prefix, platform = Path(self.scratch.name, "prefix"), sysconfig.get_platform()
            install(tree, prefix)
        for path in prefix.rglob("*"):
            # A wheel holds no links, and the only ones are for linking with -lsgang.
            if path.is_file() and not path.is_symlink():
                build_data["force_include"][str(path)] = f"sgang/{path.relative_to(prefix)}"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"[-.]", "_", platform)
