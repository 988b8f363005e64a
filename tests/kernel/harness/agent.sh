#!/bin/bash
# Runs in a guest: connects to HOST PORT, and answers each command with its status and output.
# Both directions carry one line of base64 at a time.

# user UID COMMAND: runs COMMAND as that user, who is also in group 500.
user() { setpriv --reuid "$1" --regid "$1" --groups 500 bash -ec "$2"; }

# Empties the caches, so that what follows has to ask the servers.
cold() { sync && echo 3 >/proc/sys/vm/drop_caches; }

# put SAMPLE FILE [DD_OPTION...]: durably writes /run/SAMPLE over the start of FILE.
put() { dd if="/run/$1" of="$2" bs=1M conv=fsync,notrunc status=none "${@:3}"; }

# direct FILE [DD_OPTION...]: prints FILE as O_DIRECT reads see it.
direct() { dd if="$1" bs=1M iflag=direct status=none "${@:2}"; }

# same FILE MODEL: the two agree for O_DIRECT and buffered reads, whose ends are decided differently.
same() { direct "$1" | cmp - "$2" && cold && cmp "$1" "$2"; }

# verified_fio PATTERN BLOCK_SIZE DIRECT: writes 24 MiB, then reads it back and checks it.
verified_fio() {
    fio --name="$1-$2-$3" --rw="$1" --bs="$2" --direct="$3" --size=24M --ioengine=libaio --iodepth=8 \
        --verify=crc32c --verify_fatal=1 --verify_state_save=0 --end_fsync=1
}

set -o pipefail
umask 022
# Only what Debian has, and no time lost in searching the uncached share.
PATH=/usr/bin:/usr/sbin
exec 99<>"/dev/tcp/$1/$2"

# When a command hangs, the host asks on a second connection what everything is waiting for.
(
    exec 98<>"/dev/tcp/$1/$2" && read -r -u 98 || exit
    for task in /proc/[0-9]*; do
        if grep -qE 'nfs|rpc|folio|lock' "$task/stack"; then echo "$(<"$task/comm"): $(cut -d' ' -f2 "$task/stack" | xargs)"; fi
    done >&98
) &
disown

while read -r -u 99 line; do
    eval "$(base64 -d <<<"$line")" >/run/output 2>&1
    echo "$? $(base64 -w0 /run/output)" >&99
done
