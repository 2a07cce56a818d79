#!/bin/sh
# Written by Joulery. Powers down the nodes of a reservation that is in force, and at other times does nothing.
# Run it every minute as a Slurm administrator: an operator may not change a node's state.
# Slurm wakes the nodes for jobs once the reservation ends. Times are in UTC.
set -eu
export TZ=UTC

{% include "expiry.sh" %}

power_down() {  # START END NODES
    [ "$now" -ge "$(date -d "$1" +%s)" ] && [ "$now" -lt "$(date -d "$2" +%s)" ] || return 0
    # Powering down ends a drain, so a node that somebody has taken out of service is left alone.
    states=$(sinfo --noheader --Node "--nodes=$3" '--Format=NodeList: ,StateComplete:')
    nodes=$(echo "$states" | awk 'NF && $2 !~ /drain|down|fail/ { print $1 }' | sort -u | paste -sd, -)
    [ -z "$nodes" ] || scontrol update "NodeName=$nodes" State=POWER_DOWN_ASAP Reason=joulery
}

{% for reservation in reservations if reservation.sleeping_nodes %}
power_down {{ reservation.start }} {{ reservation.end }} {{ reservation.sleeping_nodes }}
{% endfor %}
