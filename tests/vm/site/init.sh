#!/bin/busybox sh
# shellcheck shell=dash
# A guest's first process. Its root is the host's files, read-only, under a layer in its own memory.
set -e
/bin/busybox --install -s /bin
mkdir /host /layer /guest
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,cache=loose,msize=524288 host /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work guest /guest
mkdir -p /guest/site
mount -t 9p -o ro,trans=virtio,cache=loose,msize=524288 site /guest/site
exec switch_root /guest /site/boot.sh
