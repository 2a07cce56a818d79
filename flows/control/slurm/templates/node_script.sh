#!/bin/sh
# Written by Joulery. Sets the power limit of this node's devices to the lowest cap in the AdminComment of its jobs.
# If no job has a cap, it restores the limits that it found. It does nothing on a node without the device.
{% if is_hook %}
trap 'exit 0' EXIT  # any other exit status drains the node
{% endif %}
set -eu
export PATH="${PATH:+$PATH:}/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # add Slurm's, if elsewhere

{% if device == "gpu" %}
command -v nvidia-smi > /dev/null || exit 0
print_limits() { nvidia-smi --query-gpu=index,power.limit --format=csv,noheader,nounits | tr -d ,; }
restore_limit() { nvidia-smi -i "$1" -pl "$2"; }
{% else %}
grep -qs '^package-' "${POWERCAP:-/sys/class/powercap}"/intel-rapl:*/name || exit 0
print_limits() {
    grep -l '^package-' "${POWERCAP:-/sys/class/powercap}"/intel-rapl:*/name | while read -r name; do
        for file in "${name%/name}/constraint_0_power_limit_uw" "${name%/name}/enabled"; do
            echo "$file $(cat "$file")"
        done
    done
}
restore_limit() { echo "$2" > "$1"; }
{% endif %}

directory=${JOULERY_RUN_DIRECTORY:-/run/joulery-node}
saved_limits=$directory/$SLURMD_NODENAME.limits
mkdir -p "$directory"
exec 9> "$directory/$SLURMD_NODENAME.lock"
flock -w 20 9

read_comments() {
    squeue --all --local --noheader --nodelist="$SLURMD_NODENAME" --states=CONFIGURING,RUNNING,SUSPENDED,STOPPED \
        --Format=admin_comment:
}
comments=$(read_comments || { sleep 2; read_comments; })
watts=$(printf '%s\n' "$comments" | sed -n 's/.*joulery(cap=\([0-9][0-9]*\).*/\1/p' | sort -n | head -n 1)

if [ -z "$watts" ]; then
    [ -f "$saved_limits" ] || exit 0
    while read -r target limit; do restore_limit "$target" "$limit"; done < "$saved_limits"
    rm "$saved_limits"
    exit 0
fi
if [ ! -s "$saved_limits" ]; then print_limits > "$saved_limits"; fi

{% include "device_limit.sh" %}
