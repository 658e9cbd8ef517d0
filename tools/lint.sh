#!/usr/bin/env bash
# Run by `./dev lint`, which installs the tools. Every warning is an error.
set -euo pipefail

files() { git ls-files -z --cached --others --exclude-standard "$@"; }

if [[ ${1:-} == --fix ]]; then
  files '*.c' '*.cpp' '*.cu' '*.h' | xargs -0 clang-format-22 -i
  ruff check --quiet --fix-only
  ruff format --quiet
fi
files '*.c' '*.cpp' '*.cu' '*.h' | xargs -0 clang-format-22 --dry-run --Werror
files '*.sh' '*.bash' '*.sbatch' dev .ci/run | xargs -0 shellcheck --external-sources
ruff check
ruff format --check
mypy
# The build's own translation units, each of which includes all the sources of a part. nvcc's options
# mean nothing to clang, so the kernels' file has only its formulas checked, through their header.
run-clang-tidy-22 -p build -quiet -hide-progress -j "$(nproc)" '\.(cxx|cpp)$'
echo "lint: clean"
