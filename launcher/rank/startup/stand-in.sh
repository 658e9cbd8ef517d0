#!/bin/sh
# Stands on a rank's PATH under the name of a launcher, or of ssh, and hands the command to sgang.
sgang_path=:$PATH:
case $sgang_path in
  *":${0%/*}:"*) sgang_path=${sgang_path%%":${0%/*}:"*}:${sgang_path#*":${0%/*}:"} ;;
esac
sgang_path=${sgang_path#:}
PATH=${sgang_path%:}
# sgang may not run in a container that the rank's command has entered by itself.
if sgang_mounts=$(readlink /proc/self/ns/mnt 2>/dev/null) &&
  [ "$sgang_mounts" != "$SGANG_MOUNT_NAMESPACE" ]; then
  SGANG_PROGRAM=
fi
set -f
IFS='
'
# shellcheck disable=SC2086
exec $SGANG_PROGRAM ${SGANG_PROGRAM:+intercept} "${0##*/}" "$@"
