#!/usr/bin/env bash
# usage: package.sh BUILD_TREE OUT. The packages for this system. Run by `./dev package`, which builds first.
set -euo pipefail
umask 022

# SGANG_FINAL_PREFIX goes into the files that name a path, in place of CPack's staging directory.
SGANG_FINAL_PREFIX=/usr cpack --config "$1/CPackConfig.cmake" -B "$2" -G DEB >&2
SGANG_FINAL_PREFIX=/opt/sgang cpack --config "$1/CPackConfig.cmake" -B "$2" -G TGZ >&2
rm -r "$2/_CPack_Packages"
