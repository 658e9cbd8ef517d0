"""Fails unless every ELF file in these archives asks only for what any site has.

usage: check_portable.py TARBALL_OR_WHEEL...
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# These are never bundled. The verbs libraries must match the site's drivers, and NVIDIA's are
# needed only on GPUs.
SITE_LIBRARIES = {
    *("ld-linux-x86-64.so.2", "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0"),
    *("librt.so.1", "libutil.so.1", "libgcc_s.so.1"),
    *("libibverbs.so.1", "libmlx5.so.1"),
    *("libcublasLt.so.12", "libcublasLt.so.13", "libcudnn.so.9"),
}
# The newest symbol versions of glibc 2.28, GCC 8's libgcc and rdma-core 28.
NEWEST = {"GLIBC": (2, 28), "GCC": (7, 0, 0), "IBVERBS": (1, 8), "MLX5": (1, 11)}


def elf_files(folder: Path) -> list[Path]:
    def is_elf(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    paths = sorted(folder.rglob("*"))
    return [path for path in paths if path.is_file() and not path.is_symlink() and is_elf(path)]


def faults(file: Path, carried: set[str]) -> Iterator[str]:
    readelf = ["readelf", "--wide", "--dynamic", "--version-info", str(file)]
    text = subprocess.check_output(readelf, text=True, env={"PATH": "/usr/bin:/bin"})
    for name in re.findall(r"\(NEEDED\).*\[(.*)\]", text):
        if name not in SITE_LIBRARIES and name not in carried:
            yield f"needs {name}, which is not bundled"
        if name == "libstdc++.so.6" and file.name.startswith("libsgang"):
            yield "needs libstdc++.so.6, and a user's Python may have an older one"
    for path in re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", text):
        if not all(entry.startswith("$ORIGIN") for entry in path.split(":")):
            yield f"looks for libraries in {path}"
    needs = text.partition("Version needs section")[2]
    for family, version in re.findall(rf"Name: ({'|'.join(NEWEST)})_(\S+)", needs):
        # One with no number, such as GLIBC_PRIVATE or GLIBC_ABI_DT_RELR, ties it to a release too.
        if not version[0].isdigit() or tuple(map(int, version.split("."))) > NEWEST[family]:
            yield f"needs {family}_{version}"
    if file.name in SITE_LIBRARIES:
        yield "must be the site's own"


def check(archive: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(archive, folder, "zip" if archive.suffix == ".whl" else "gztar")
        files = elf_files(Path(folder))
        carried = {file.name for file in files}
        found = [
            f"{file.relative_to(folder)} {fault}"
            for file in files
            for fault in faults(file, carried)
        ]
    for fault in found:
        print(f"{archive.name}: {fault}", file=sys.stderr)
    if not found:
        print(f"{archive.name}: its {len(files)} ELF files run on glibc 2.28", file=sys.stderr)
    return not found


if __name__ == "__main__":
    results = [check(Path(argument)) for argument in sys.argv[1:]]
    sys.exit(not all(results))
