# Other releases of Debian, in folders of the cache. Sourced after install.sh.
# shellcheck shell=bash disable=SC2154

# bootstrap FOLDER SUITE OPTION... runs mmdebstrap, unless it has made that folder with these options.
bootstrap() {
  local folder=$1 suite=$2
  shift 2
  [[ -f $folder.options && $(<"$folder.options") == "$suite $*" ]] && return
  echo "Bootstrapping Debian $suite in $folder" >&2
  mkdir -p "$(dirname "$folder")"
  as_root rm -rf --one-file-system "$folder" "$folder.options"
  # mmdebstrap's apt does not read this machine's settings, which say how to use its mirror.
  local settings
  settings=$(apt-config dump --no-empty Acquire::http::Proxy Acquire::Check-Valid-Until)
  # Its mounts stay in a namespace, so that none is left in a folder that is later deleted. It starts
  # no daemons: mmdebstrap has a policy-rc.d of its own.
  as_root unshare --mount mmdebstrap --mode=root --quiet ${settings:+"--aptopt=$settings"} \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg --dpkgopt=force-unsafe-io "$@" \
    "$suite" "$folder" "deb ${SGANG_DEBIAN_MIRROR:-http://deb.debian.org/debian} $suite main"
  echo "$suite $*" >"$folder.options"
}

# bootstrap_distribution NAME, where NAME is 11, 13 or testing.
bootstrap_distribution() {
  local suite packages=("${sandbox_packages[@]}" python3-venv ca-certificates)
  case $1 in
    11)
      # It builds only the plugin. Its UCX is too old for sgang, and its rdma-core the oldest here.
      suite=bullseye
      packages+=(g++ libslurm-dev libpmix-dev libucx0)
      ;;
    13)
      suite=trixie
      packages+=("${build_packages[@]}" "${test_packages[@]}")
      ;;
    testing)
      # It has no rclone, and gets conda-forge's.
      suite=forky
      packages+=("${build_packages[@]}" "${test_packages[@]/rclone/}")
      ;;
    *)
      echo "The distributions are 11, 13 and testing, not $1." >&2
      return 2
      ;;
  esac
  bootstrap "$cache/debian-$1" "$suite" --variant=minbase --include="${packages[*]}"
  [[ $1 == testing ]] || return 0
  conda_packages "$cache/rclone" rclone
  as_root install "$cache/rclone/bin/rclone" "$cache/debian-$1/usr/local/bin"
}

# Only unpacked, for a cross compiler's --sysroot and for qemu. None of its programs is run.
bootstrap_aarch64() {
  local folder=$cache/debian-aarch64 link
  local packages=(libc6-dev libstdc++6 libgomp1 "${library_packages[@]}")
  # shellcheck source=/dev/null
  bootstrap "$folder" "$(source /etc/os-release && echo "$VERSION_CODENAME")" --variant=extract \
    --architectures=arm64 --skip=check/qemu --include="${packages[*]}"
  # An absolute link would lead to this machine's files.
  find "$folder/usr/lib" -type l -lname '/*' | while read -r link; do
    as_root ln --symbolic --relative --force --no-dereference "$folder$(readlink "$link")" "$link"
  done
}
