"""Puts the libraries of an installed portable build beside it, with their licences.

usage: bundle.py PREFIX TOOLCHAIN PMIX, where the last two are conda environments.

Each library gets a name of its own, such as libz-sgang.so.1. So it is never taken for the copy that
a user's program asks for, nor that copy for it, whatever LD_LIBRARY_PATH says.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from check_portable import SITE_LIBRARIES, elf_files

# A process must have one of each, so these keep their names. Only sgang's own programs load them.
COMPILERS_LIBRARIES = {"libstdc++.so.6", "libgomp.so.1"}
# What is opened by name, and so is nothing's dependency.
OPENED = ("libucp.so.0", "libpmix.so.2")
MODULES = ("ucx/libuct_ib.so.0", "ucx/libuct_cma.so.0", "pmix/pmix_mca_pcompress_zlib.so")
# What is compiled into sgang: conda's packages, and Debian's.
CONDA_HEADERS = {"cli11", "cpp-httplib", "fmt", "nlohmann_json"}
DEBIAN_PACKAGES = ("libcsv3", "libprotozero-dev", "libutfcpp-dev")


def bundled_name(name: str) -> str:
    keep = name in SITE_LIBRARIES or name in COMPILERS_LIBRARIES
    return name if keep else name.replace(".so", "-sgang.so", 1)


class Bundle:
    def __init__(self, prefix: Path, toolchain: Path, pmix: Path) -> None:
        self.prefix, self.toolchain, self.pmix = prefix, toolchain, pmix
        # Laid out as a prefix, which is how UCX and PMIx find their modules.
        self.libraries = prefix / "lib/sgang/bundled/lib"
        self.sources: set[Path] = set()

    def patchelf(self, *arguments: str | Path) -> str:
        return subprocess.check_output([self.toolchain / "bin/patchelf", *arguments], text=True)

    def find(self, name: str) -> Path:
        for environment in (self.pmix, self.toolchain):
            if (environment / "lib" / name).exists():
                return environment / "lib" / name
        sys.exit(f"bundle.py: {name} is neither conda's nor one that every site has")

    def add(self, name: str) -> None:
        is_module = name in MODULES
        copy = self.libraries / (name if is_module else bundled_name(name))
        if name in SITE_LIBRARIES or copy.exists():
            return
        copy.parent.mkdir(parents=True, exist_ok=True)
        self.sources.add(source := self.find(name).resolve())
        # Before patchelf, whose output strip can damage.
        strip = self.toolchain / "bin/x86_64-conda-linux-gnu-strip"
        subprocess.run([strip, "--strip-unneeded", "-o", copy, source], check=True)
        if not is_module:
            self.patchelf("--set-soname", copy.name, copy)
        self.link(copy)

    def link(self, file: Path, is_program: bool = False) -> None:
        """Bundles what the file needs, and points the file at that."""
        for name in self.patchelf("--print-needed", file).split():
            self.add(name)
            if bundled_name(name) != name:
                self.patchelf("--replace-needed", name, bundled_name(name), file)
        path = "$ORIGIN/" + os.path.relpath(self.libraries, file.parent)
        self.patchelf("--remove-rpath", file)
        # A program's RPATH outranks LD_LIBRARY_PATH, where a module may have put an old libstdc++.
        self.patchelf(*["--force-rpath"] * is_program, "--set-rpath", path, file)

    def use_sites_ucx_settings(self) -> None:
        """UCX would look for ucx.conf where conda put it. The site's describes the fabric."""
        library = self.libraries / bundled_name("libucs.so.0")
        built, code = bytes(self.toolchain / "etc/ucx") + b"\0", library.read_bytes()
        if built not in code:
            sys.exit(f"bundle.py: {library.name} does not name {self.toolchain}/etc/ucx")
        library.write_bytes(code.replace(built, b"/etc/ucx".ljust(len(built), b"\0")))

    def add_licences(self) -> None:
        folder = self.prefix / "share/doc/sgang/licenses"
        for environment in (self.toolchain, self.pmix):
            for record in environment.glob("conda-meta/*.json"):
                package = json.loads(record.read_text())
                files = {environment / file for file in package["files"]}
                if package["name"] not in CONDA_HEADERS and not files & self.sources:
                    continue
                # GCC's libraries have theirs among their files, as an exception to the GPL.
                texts = [file for file in files if "RUNTIME.LIBRARY.EXCEPTION" in file.name]
                if texts:
                    texts.append(Path("/usr/share/common-licenses/GPL-3"))
                texts += Path(package["extracted_package_dir"], "info/licenses").glob("*")
                copy_texts(texts, folder / f"{package['name']}-{package['version']}")
        for name in DEBIAN_PACKAGES:
            notice = Path("/usr/share/doc", name, "copyright")
            common = Path("/usr/share/common-licenses").iterdir()
            cited = [text for text in common if str(text) in notice.read_text()]
            copy_texts([notice, *cited], folder / name)
        if (self.prefix / "lib/sgang/libsgang_cuda.so").exists():
            # CUDA's runtime is linked into it.
            toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]
            patterns = ("EULA.txt", "dist-info/nvidia_cuda_runtime-*/licenses/*")
            texts = [text for pattern in patterns for text in toolkit.glob(pattern)]
            copy_texts(texts, folder / "cuda-runtime")
        if (self.prefix / "lib/sgang/libsgang_cuda_compute.so").exists():
            packages = Path(__file__).parents[1] / "build/venv/lib"
            texts = list(packages.glob("*/site-packages/nvidia_cudnn_frontend-*/licenses/*"))
            copy_texts(texts, folder / "cudnn-frontend")


def copy_texts(texts: list[Path], folder: Path) -> None:
    if not texts:
        sys.exit(f"bundle.py: found no licence for {folder.name}")
    folder.mkdir(parents=True, exist_ok=True)
    for text in texts:
        shutil.copyfile(text, folder / text.name)


def main() -> None:
    bundle = Bundle(*(Path(argument).absolute() for argument in sys.argv[1:]))
    for file in elf_files(bundle.prefix):
        bundle.link(file, is_program=".so" not in file.name)
    for name in (*OPENED, *MODULES):
        bundle.add(name)
    bundle.use_sites_ucx_settings()
    shutil.copytree(bundle.pmix / "share/pmix", bundle.libraries.parent / "share/pmix")
    bundle.add_licences()


if __name__ == "__main__":
    main()
