#!/bin/sh
# Process 1 of a guest, once the image's init has mounted the host's folders.
set -eu
mountpoint -q /dev || mount -t devtmpfs dev /dev
mkdir -p /dev/pts /dev/shm /etc/target/pr /etc/multipath/conf.d
mount -t devpts pts /dev/pts
mount -t tmpfs shm /dev/shm
mount -t tmpfs run /run
mkdir /run/lock
ln -sfn /proc/self/fd /dev/fd
mount --make-rshared /

if [ "$lab_engine" = uml ]; then
    # kubelet will not start without a clock speed, and user-mode Linux reports none.
    { cat /proc/cpuinfo; echo 'cpu MHz : 2000.000'; } >/run/cpuinfo
    mount --bind /run/cpuinfo /proc/cpuinfo
    # This kernel lacks the ALUA handler that multipath would choose for LIO.
    printf 'devices {\n device {\n  vendor "LIO-ORG"\n  product ".*"\n  hardware_handler "0"\n }\n}\n' \
        >/etc/multipath/conf.d/lab.conf
fi

echo "$lab_name" >/proc/sys/kernel/hostname
if [ ! -e /etc/lab-booted ]; then
    echo "127.0.0.1 localhost $lab_name" >/etc/hosts
    echo "InitiatorName=$lab_initiator" >/etc/iscsi/initiatorname.iscsi
    : >/etc/lab-booted
fi
ip -batch - <<END
link set lo up
addr add $lab_address/24 dev eth0
link set eth0 up
addr add $lab_control/24 dev eth1
link set eth1 up
END

modprobe -a sd_mod iscsi_tcp dm_multipath dm_service_time dm_round_robin loop
/lib/systemd/systemd-udevd --daemon
case $lab_services in *iscsid*) iscsid ;; esac
case $lab_services in *multipathd*) multipathd ;; esac

cd /
PYTHONPATH=/repo python3 -B -S -m tests.lab.guest_server "$lab_control" &
# Waiting also reaps orphans. The host ends the guest: a power-off can hang on stuck I/O.
wait
