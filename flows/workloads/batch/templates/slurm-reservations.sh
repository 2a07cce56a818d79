#!/bin/sh
# Written by Joulery. Reserves nodes so that the machine stays under its power limit. Run it as a Slurm operator.
# It replaces the reservations of an earlier plan for these nodes, and stops no job. Times are in UTC.
set -eu
export TZ=UTC
prefix={{ prefix }}
made=0

{% include "expiry.sh" %}

reserve() {  # START END NODES
    start=$(date -d "$1" +%s) end=$(date -d "$2" +%s)
    [ "$now" -lt "$end" ] || return 0
    [ "$now" -lt "$start" ] || start=$now
    made=$((made + 1))
    scontrol create reservation "ReservationName=$prefix-$now-$$-$made" "StartTime=$(date -d "@$start" +%FT%T)" \
        "EndTime=$2" Users=root Flags=MAINT,IGNORE_JOBS "Nodes=$3"
    SLURM_TIME_FORMAT=%s squeue --noheader --states=RUNNING,CONFIGURING "--nodelist=$3" --format='%i %e' |
        awk -v start="$start" -v at="$1" '$2 > start { print "Warning: job " $1 " may still run at " at }' >&2
}

# The earlier reservations go last, so that no job can start in between.
earlier=$(scontrol --oneliner show reservations | sed -n "s/^ReservationName=\($prefix-[0-9-]*\) .*/\1/p")

{% for reservation in reservations %}
reserve {{ reservation.start }} {{ reservation.end }} {{ reservation.nodes }}
{% endfor %}

for name in $earlier; do
    scontrol delete "ReservationName=$name"
done
