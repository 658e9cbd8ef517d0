# Builds and tests the source on other distributions and processors. Sourced after bootstrap.sh.
# shellcheck shell=bash disable=SC2154

# with_checkout NAME COMMAND... runs it in that distribution, in this checkout, which is read-only
# there but for a build folder of the distribution's own.
with_checkout() {
  local folder=$cache/debian-$1 certificates=/etc/ssl/certs/ca-certificates.crt
  shift
  as_root install --directory --owner=1000 --group=1000 "$folder/build"
  as_root tools/in-folder.sh "$folder" "$PWD:/sgang:ro" "$folder/build:/sgang/build:rw" \
    "$PWD/build/environment-modules:/sgang/build/environment-modules:ro" \
    "$certificates:$certificates:ro" -- env --chdir=/sgang PIP_CERT=$certificates \
    ${PIP_INDEX_URL:+"PIP_INDEX_URL=$PIP_INDEX_URL"} "$@"
}

# test_source_in NAME: the unit and cluster tests, on that distribution's compiler, libraries and Slurm.
test_source_in() {
  unpack_environment_modules
  # shellcheck disable=SC2016
  with_checkout "$1" bash -ec 'source tools/install.sh
    install_python_tools
    cmake --preset release -DCMAKE_CXX_COMPILER_LAUNCHER=ccache --log-level=NOTICE
    cmake --build build --parallel "$(nproc)"
    ctest --test-dir build --output-on-failure --no-tests=error --parallel "$(($(nproc) + 1))" \
      --tests-regex "^(unit|cluster)-"'
}

test_aarch64() {
  install_packages cmake ninja-build ccache pkg-config g++-aarch64-linux-gnu qemu-user-static mmdebstrap
  bootstrap_aarch64
  cmake --preset aarch64 -DCMAKE_SYSROOT="$cache/debian-aarch64" \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache --log-level=NOTICE >/dev/null
  cmake --build build/aarch64 --parallel "$(nproc)" --target programs unit-tests
  ctest --test-dir build/aarch64 --output-on-failure --no-tests=error --parallel "$(nproc)" \
    --tests-regex '^(unit-|simulation$)' "$@"
}
