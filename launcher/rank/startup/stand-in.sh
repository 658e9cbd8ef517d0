#!/bin/sh
# Stands on a rank's PATH under the name of a launcher, or of ssh, and hands the command to sgang.
path=:$PATH:
own=${0%/*}
case $path in *":$own:"*) path=${path%%":$own:"*}:${path#*":$own:"} ;; esac
path=${path#:}
PATH=${path%:}
# sgang may not run in a container that the rank's command has entered by itself.
if mounts=$(readlink /proc/self/ns/mnt 2>/dev/null) && [ "$mounts" != "$SGANG_MOUNT_NAMESPACE" ]; then
  SGANG_PROGRAM=
fi
set -f
IFS='
'
# shellcheck disable=SC2086
exec $SGANG_PROGRAM ${SGANG_PROGRAM:+intercept} "${0##*/}" "$@"
