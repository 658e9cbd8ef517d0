#!/bin/bash
# Starts a guest's services, and then runs the commands that the tests send it.
# The kernel's command line sets GUEST and ADDRESS.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8

mount_system() {
  mount -t proc proc /proc
  mount -t sysfs sysfs /sys
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  mount -t devtmpfs devtmpfs /dev
  mkdir -p /dev/pts /dev/shm /lib/modules /opt/sgang /nfs
  mount -t devpts devpts /dev/pts
  for folder in /dev/shm /run /tmp /var/tmp /var/lib/nfs; do mount -t tmpfs tmpfs $folder; done
  ln -s /proc/self/fd /dev/fd
  ln -s fd/0 /dev/stdin
  ln -s fd/1 /dev/stdout
  ln -s fd/2 /dev/stderr
  mount --bind /site/modules /lib/modules
  mount --bind /site/sgang /opt/sgang
  mkdir /logs
  mount -t 9p -o trans=virtio logs /logs
}

join_cluster() {
  hostname "$GUEST"
  cp -r /site/etc /
  cat /site/passwd >>/etc/passwd
  cat /site/group >>/etc/group
  ip link set lo up
  ip address add "$ADDRESS/24" dev eth0
  ip link set eth0 up
}

serve_files() {
  modprobe -a crc32c_generic virtio_blk ext4 nfsd
  mount /dev/vda /nfs
  # What the server knows of its clients outlasts a restart, so that they can reclaim their locks.
  mkdir -p /nfs/server/nfsdcld /nfs/export
  mount --bind /nfs/server /var/lib/nfs
  : >/var/lib/nfs/etab
  while IFS=: read -r user _ id _; do
    install -d -o "$id" -g "$id" -m 755 "/nfs/export/$user"
  done </site/passwd
  mkdir /run/rpc_pipefs
  mount -t rpc_pipefs rpc_pipefs /run/rpc_pipefs
  mount -t nfsd nfsd /proc/fs/nfsd
  nfsdcld --pipefsdir=/run/rpc_pipefs
  exportfs -o rw,fsid=0,no_subtree_check '*:/nfs/export'
  rpc.mountd --no-nfs-version 3
  rpc.nfsd --no-nfs-version 3 --grace-time 10 --lease-time 20 4
}

use_files_and_munge() {
  modprobe nfsv4
  mount -t nfs4 -o retry=10 files:/ /nfs
  mkdir /run/munge
  install -m 400 /site/munge.key /run/munge/key
  munged --force --key-file=/run/munge/key --seed-file=/run/munge/seed --log-file=/run/munge/log
}

start_controller() {
  use_files_and_munge
  mkdir /run/slurmctld
  slurmctld
}

start_node() {
  use_files_and_munge
  modprobe -a crc32_generic rdma_rxe ib_uverbs rdma_ucm
  rdma link add rxe0 type rxe netdev eth0
  chmod a+rw /dev/infiniband/*
  # With no systemd, slurmd's place among the cgroups is made here.
  mkdir /sys/fs/cgroup/system.slice /run/slurmd
  for group in /sys/fs/cgroup /sys/fs/cgroup/system.slice; do
    echo '+cpuset +cpu +memory +pids' >$group/cgroup.subtree_control
  done
  slurmd -b
}

mount_system
join_cluster
ulimit -l unlimited
case $GUEST in
  files) serve_files ;;
  login) start_controller ;;
  *) start_node ;;
esac
ports=(/dev/vport*)
python3 /site/relay.py <>"${ports[0]}" >&0 &
# As the first process, this also reaps orphans.
wait
