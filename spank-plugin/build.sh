#!/bin/sh
# Builds sgang's SPANK plugin for this site's Slurm, with only a C++17 compiler and Slurm's headers.
set -eu

usage() {
  cat <<'TEXT'
usage: build.sh [--slurm DIR] [--output FILE] [--sgang COMMAND]

  --slurm DIR      Slurm's prefix, which has include/slurm/spank.h; by default that of srun
  --output FILE    by default lib/sgang/spank_sgang.so of the sgang that has this script
  --sgang COMMAND  the sgang that the plugin runs; by default the one that has this script

It compiles with $CXX, or else c++, and prints the line for plugstack.conf.
TEXT
}

refuse() {
  echo "build.sh: $*" >&2
  exit 2
}

source=$(dirname "$(realpath "$0")")
# Installed, this is PREFIX/share/sgang/spank-plugin. In a checkout there is no prefix.
prefix=${source%/share/sgang/spank-plugin}
slurm='' output='' sgang=''
if [ "$prefix" != "$source" ]; then
  output=$prefix/lib/sgang/spank_sgang.so sgang=$prefix/bin/sgang
fi
while [ $# -gt 0 ]; do
  case $1 in
    -h | --help) usage && exit ;;
    --slurm=* | --output=* | --sgang=*) option=${1%%=*} value=${1#*=} ;;
    --slurm | --output | --sgang)
      [ $# -gt 1 ] || refuse "$1 needs a value"
      option=$1 value=$2
      shift
      ;;
    *) usage >&2 && refuse "there is no option $1" ;;
  esac
  shift
  [ -n "$value" ] || refuse "$option needs a value"
  value=$(realpath --canonicalize-missing --no-symlinks -- "$value")
  case $option in
    --slurm) slurm=$value ;;
    --output) output=$value ;;
    --sgang) sgang=$value ;;
  esac
done
if [ -z "$output" ] || [ -z "$sgang" ]; then
  refuse "this copy is not part of an installed sgang, so give --output and --sgang"
fi
[ ! -d "$output" ] || output=$output/spank_sgang.so

if [ -z "$slurm" ]; then
  slurm=$(dirname "$(dirname "$(realpath "$(command -v srun || echo /usr/bin/srun)")")")
fi
[ -f "$slurm/include/slurm/spank.h" ] ||
  refuse "there is no $slurm/include/slurm/spank.h; install slurm-devel or libslurm-dev, or give --slurm DIR"
compiler=${CXX:-c++}
command -v "${compiler%% *}" >/dev/null || refuse "there is no $compiler; install g++, or set CXX"
{ mkdir -p "$(dirname "$output")" && [ -w "$(dirname "$output")" ]; } ||
  refuse "cannot write $output; give --output FILE"

# Renamed into place, since running commands have the old file mapped.
trap 'rm -f "$output.$$"' EXIT
# shellcheck disable=SC2086 # CXX may have arguments
$compiler -std=c++17 -O2 -shared -fPIC -I "$slurm/include" -o "$output.$$" "$source"/*.cpp \
  -Xlinker "--version-script=$source/exports.map" -ldl
chmod 644 "$output.$$"
mv -f "$output.$$" "$output"

[ -x "$sgang" ] || echo "build.sh: warning: there is no program $sgang on this machine" >&2
line="optional $output"
[ "$output" = "${sgang%/bin/sgang}/lib/sgang/spank_sgang.so" ] || line="$line sgang=$sgang"
case $output$sgang in
  *[[:space:]#]*)
    echo "Built $output. plugstack.conf cannot hold a path with a space or a #, so it has no line:" \
      "give --output and --sgang plain paths, which may lead through links." >&2
    ;;
  *)
    echo "Built it. Add this line to plugstack.conf, on login and compute nodes:" >&2
    echo "$line"
    ;;
esac
