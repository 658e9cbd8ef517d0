# The portable tarball and the wheel. Sourced after install.sh.
# shellcheck shell=bash disable=SC2154

toolchain=$cache/portable/toolchain
pmix=$cache/portable/pmix

install_portable_toolchain() {
  # This is the last build of UCX on rdma-core 28. The verbs modules of later ones ask for symbols
  # that Rocky 8.4 and Ubuntu 20.04 do not have, and UCX then takes TCP in silence.
  conda_packages "$toolchain" gxx_linux-64=14 sysroot_linux-64=2.28 patchelf=0.17.2 \
    ucx=1.15.0=h64cca9d_0 'onednn=3.12.1=omp*' cli11=2.5 cpp-httplib=0.18.7 fmt=11.2 icu=75 \
    isa-l=2.32 libsodium=1.0.22 nlohmann_json=3.12 xxhash=0.8.3 yaml-cpp=0.8
  # Apart, for the build of libxml2 that has no ICU. The other would bring a second C++ library
  # into a user's Python.
  conda_packages "$pmix" libpmix=5.0.8 libxml2-16=2.15.4=hbdfff7e_1
}

# conda-forge lacks these, so they are Debian's: headers, and libcsv, which asks little of glibc. They
# are reached by links, since /usr/include would bring this machine's glibc into the build.
link_debian_libraries() {
  ln --symbolic --force /usr/include/{csv.h,protozero,utf8,utf8.h} "$toolchain/include"
  ln --symbolic --force /usr/lib/x86_64-linux-gnu/libcsv.so* "$toolchain/lib"
  # Of PMIx and Open MPI the build takes only the headers.
  local name
  for name in pmix ompi-c; do
    printf 'Name: %s\nDescription: headers\nVersion: %s\nCflags: %s\n' "$name" \
      "$(pkg-config --modversion "$name")" "$(pkg-config --cflags "$name")" \
      >"$toolchain/lib/pkgconfig/$name.pc"
  done
}

configure_portable() {
  install_portable_toolchain
  link_debian_libraries
  local compiler=$toolchain/bin/x86_64-conda-linux-gnu-g++
  PKG_CONFIG_LIBDIR=$toolchain/lib/pkgconfig cmake --preset portable --log-level=NOTICE \
    -DCMAKE_CXX_COMPILER="$compiler" -DCMAKE_CUDA_HOST_COMPILER="$compiler" \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_PREFIX_PATH="$toolchain" >/dev/null
}

# package_portable OUT packs the tree that has been built in build/portable.
package_portable() (
  umask 022
  local staging=$PWD/build/portable/staging name
  name=sgang-$(sed -n 's/^CMAKE_PROJECT_VERSION:STATIC=//p' build/portable/CMakeCache.txt)-portable-x86_64
  rm -rf "$staging"
  # A modulefile that is copied out of the tree takes sgang to be there.
  SGANG_FINAL_PREFIX=/opt/sgang cmake --install build/portable --component main --strip \
    --prefix "$staging/$name" >/dev/null
  python3 -B tools/bundle.py "$staging/$name" "$toolchain" "$pmix"
  tar --create --gzip --owner=0 --group=0 --sort=name --file "$staging/$name.tar.gz" \
    --directory "$staging" "$name"
  SGANG_PORTABLE_TREE=$staging/$name "$venv/bin/python" -m hatchling build --target wheel \
    --directory "$staging" >&2
  python3 -B tools/check_portable.py "$staging"/*.{tar.gz,whl}
  mkdir -p "$1"
  mv "$staging"/*.{tar.gz,whl} "$1"
)
