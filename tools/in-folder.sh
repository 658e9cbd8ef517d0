#!/usr/bin/env bash
# usage: in-folder.sh FOLDER [SOURCE:TARGET:ro|rw]... -- COMMAND...
#
# Runs a command in a bootstrapped Debian, as its ordinary user `tester`, in that user's home. It sees
# nothing of this machine but the mounts that are named, and no cgroups. Needs root.
set -euo pipefail

if (($$ != 1)); then
  # The mounts, and whatever the command leaves running, end with these namespaces.
  exec unshare --mount --pid --ipc --fork --kill-child "${BASH_SOURCE[0]}" "$@"
fi

folder=$1
shift
grep --quiet ^tester: "$folder/etc/passwd" ||
  chroot "$folder" useradd --uid 1000 --create-home --shell /bin/bash tester
[[ -e $folder/etc/hosts ]] || echo "127.0.0.1 localhost" >"$folder/etc/hosts"
mount --bind "$folder" "$folder"
while [[ $1 != -- ]]; do
  IFS=: read -r source target mode <<<"$1"
  shift
  [[ -e $folder$target ]] || mkdir -p "$folder$target"
  mount --bind -o "$mode" "$source" "$folder$target"
done
shift
mount --types proc proc "$folder/proc"
mount --types sysfs sysfs "$folder/sys"
mount --rbind /dev "$folder/dev"
mount --types tmpfs tmpfs "$folder/dev/shm"

# Not chroot, under which the kernel refuses the sandbox its user namespace.
cd "$folder"
pivot_root . mnt
hash -r
umount --lazy /mnt
cd /home/tester
# bash stays process 1, to reap orphans.
setpriv --reuid=1000 --regid=1000 --clear-groups env --default-signal --ignore-environment \
  HOME=/home/tester USER=tester LOGNAME=tester LANG=C.UTF-8 PATH=/usr/local/bin:/usr/bin:/bin "$@"
exit
