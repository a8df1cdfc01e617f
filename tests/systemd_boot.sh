#!/bin/sh
# Runs as PID 1 of new cgroup, mount, PID, UTS and IPC namespaces: turns a folder into the root of a small
# machine, and runs a command in it. Of the host it keeps the network, the GPUs and a read-only /usr.
#
# usage: systemd_boot.sh ROOT CONSOLE USR COMMAND...
#
# USR is "read-only", or "overlay" for a /usr whose changes last as long as the namespaces.
# ROOT/shared lists, one to a line, further host paths to show read-only under /host.
set -eu
root=$1 console=$2 usr=$3
shift 3

# usage: show HOST_PATH PATH
show() {
    if [ -d "$1" ]; then
        mkdir -p "$2"
    elif [ ! -e "$2" ]; then
        mkdir -p "${2%/*}" && touch "$2"
    fi
    mount --rbind "$1" "$2"
}

show_read_only() {
    show "$1" "$2"
    mount -o remount,bind,ro "$2"
}

mount --bind "$root" "$root"
cd "$root"
mkdir -p dev proc root run sys tmp usr var/tmp
chmod 1777 tmp var/tmp
ln -sfn ../run var/run
mount -t tmpfs -o mode=755 tmpfs run

if [ "$usr" = overlay ]; then
    mkdir run/usr-changes run/usr-work
    mount -t overlay -o lowerdir=/usr,upperdir=run/usr-changes,workdir=run/usr-work overlay usr
else
    show_read_only /usr ./usr
fi
for name in bin sbin lib lib64 opt; do
    if [ -L "/$name" ]; then
        ln -sfn "$(readlink "/$name")" "$name"
    elif [ -d "/$name" ]; then
        show_read_only "/$name" "./$name"
    fi
done
while read -r path; do
    show_read_only "$path" "./host$path"
done <shared

# The host's own units must never be started.
for units in usr/lib/systemd/system usr/local/lib/systemd/system; do
    [ ! -d $units ] || mount -t tmpfs -o mode=755 tmpfs $units
done

mount -t tmpfs -o mode=755 tmpfs dev
mkdir dev/shm
mount -t tmpfs tmpfs dev/shm
for device in /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/nvidia*; do
    [ ! -e "$device" ] || show "$device" ".$device"
done
ln -s pts/ptmx dev/ptmx
show "$console" ./dev/console

# PID 1 tunes the kernel when it can.
mount -t proc proc proc
show_read_only proc/sys proc/sys
mount --bind /sys sys
mount -o remount,bind,ro sys
mount -t cgroup2 cgroup2 sys/fs/cgroup

mkdir -p run/old-root run/systemd/system run/user/0
pivot_root . run/old-root
umount --lazy /run/old-root
mount --make-rshared /
exec setpriv --bounding-set -sys_module,-sys_time,-syslog,-audit_control "$@"
