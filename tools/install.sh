# What ./dev installs, and how. Sourced from the repository's root.
# shellcheck shell=bash disable=SC2034

library_packages=(
  catch2 libcli11-dev libdnnl-dev
  libfmt-dev libpmix-dev libslurm-dev libucx-dev libxxhash-dev libyaml-cpp-dev nlohmann-json3-dev
  libcpp-httplib-dev libcsv-dev libicu-dev libisal-dev libopenmpi-dev libprotozero-dev
  libsodium-dev libutfcpp-dev zlib1g-dev
)
build_packages=(g++ cmake ninja-build ccache pkg-config "${library_packages[@]}")
sandbox_packages=(
  slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge iproute2 dataset-fashion-mnist
)
package_packages=(dpkg-dev file)
test_packages=(
  openmpi-bin procps nfs-ganesha nfs-ganesha-vfs libnfs-dev libfuse3-dev
  python3-torch lmod man-db curl git git-lfs rclone rsync "${package_packages[@]}"
)
# For `./dev test --frameworks` alone.
heavy_packages=(chromium slurmdbd mariadb-server-core)
# For `./dev test --cluster` alone.
vm_packages=(
  qemu-system-x86 busybox-static cpio kmod e2fsprogs ibverbs-providers nfs-kernel-server procps
  openmpi-bin python3-torch curl ucx-utils
)
lint_packages=(clang-format-22 clang-tidy-22 libomp-22-dev shellcheck)

venv=$PWD/build/venv
cache=${XDG_CACHE_HOME:-$HOME/.cache}/sgang
pytorch=$cache/pytorch

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian, so see to it that the equivalents of these are installed: $*" >&2
    return
  fi
  local package missing=()
  for package; do
    [[ $(dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing ${missing[*]}" >&2
  as_root apt-get update --quiet
  # Debian starts a daemon when it installs one. Slurm's must run only inside the sandbox.
  (
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy ]]; then
      trap 'as_root rm -f "$policy"' EXIT
      printf '#!/bin/sh\nexit 101\n' | as_root install --mode=755 /dev/stdin "$policy"
    fi
    as_root env DEBIAN_FRONTEND=noninteractive \
      apt-get install --yes --quiet --no-install-recommends "${missing[@]}"
  )
  for package in "${missing[@]}"; do
    if [[ $package =~ ^(slurmctld|slurmd|slurmdbd|munge|nfs-ganesha)$ && -d /run/systemd/system ]]; then
      as_root systemctl disable "$package"
    fi
  done
}

install_python_tools() {
  install_packages python3-venv
  cmp --silent tests/requirements.txt "$venv/requirements.txt" && return
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --requirement tests/requirements.txt
  cp tests/requirements.txt "$venv/requirements.txt"
}

# Debian will not install Environment Modules beside Lmod, so it is only unpacked.
unpack_environment_modules() (
  [[ -d build/environment-modules ]] && exit
  mkdir -p build/download
  cd build/download || exit
  apt-get download --quiet environment-modules
  dpkg-deb --extract environment-modules_*.deb ../environment-modules
)

# The virtual machines' kernel. Installing it would make it this machine's.
unpack_kernel() (
  [[ -d build/kernel ]] && exit
  mkdir -p build/download
  cd build/download || exit
  image=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" {print $2; exit}')
  apt-get download --quiet "$image"
  dpkg-deb --extract "$image"_*.deb ../kernel.new
  /usr/sbin/depmod --basedir ../kernel.new "${image#linux-image-}"
  mv ../kernel.new ../kernel
)

# conda_create PREFIX PACKAGE...
conda_create() {
  local prefix=$1 tool
  shift
  for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
      "$tool" create --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
      return
    fi
  done
  echo "These come from conda-forge, so install micromamba, mamba or conda: $*" >&2
  return 1
}

# conda_environment PREFIX MODULE PACKAGE...
conda_environment() {
  "$1/bin/python" -c "import $2" 2>/dev/null || conda_create "$1" "${@:3}"
}

# conda_packages PREFIX PACKAGE... makes the environment again when the list has changed.
conda_packages() {
  [[ -f $1/packages && $(<"$1/packages") == "${*:2}" ]] && return
  rm -rf "$1"
  conda_create "$@" >&2
  echo "${*:2}" >"$1/packages"
}

# The benchmarks' peer. conda-forge's build on OpenBLAS is the fastest PyTorch for these models.
install_pytorch() {
  conda_environment "$pytorch" torch python=3.12 'pytorch=*=cpu_generic*' numpy
}

# Debian has no Apptainer, and its rclone is too old to serve S3.
install_container_tools() {
  install_packages busybox-static docker-registry
  conda_environment "$cache/apptainer" venv apptainer 'rclone>=1.65' python
}

install_horovod() {
  # It is built against an older PyTorch, and MPICH.
  conda_environment "$cache/horovod" horovod horovod 'pytorch=2.1=cpu*' 'numpy<2'
}

# A peer of `./dev bench rescue`, and nothing else's dependency.
install_torchft() {
  install_pytorch
  [[ -x $cache/torchft/bin/torchft_lighthouse ]] && return
  "$pytorch/bin/python" -m venv --system-site-packages "$cache/torchft"
  "$cache/torchft/bin/pip" install --quiet torchft==0.2.0 opentelemetry-sdk==1.39.1
}

install_frameworks() {
  install_container_tools
  install_pytorch
  install_horovod
  local list=tests/frameworks/requirements.txt pip=$cache/frameworks/bin/pip packages
  if ! cmp --silent "$list" "$cache/frameworks/requirements.txt"; then
    "$pytorch/bin/python" -m venv --system-site-packages "$cache/frameworks"
    "$pip" install --quiet --requirement "$list"
    cp "$list" "$cache/frameworks/requirements.txt"
  fi
  # Each line is a folder for PYTHONPATH, which is named after its first package.
  while read -ra packages; do
    [[ -d $cache/older/${packages[0]} ]] ||
      "$pip" install --quiet --no-deps --target "$cache/older/${packages[0]}" "${packages[@]}"
  done <tests/frameworks/older.txt
}
