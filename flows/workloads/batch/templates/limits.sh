#!/bin/sh
# Written by Joulery. Sets the power limit of each device in a node. Run it as root, and again after each boot.
set -eu

{% include "expiry.sh" %}

{% if has_types %}
case "${1:-}" in
{% for node_type in node_types %}
    {{ node_type.name }}) watts={{ node_type.cap_w | int }} ;;
{% endfor %}
    *) printf 'Give the type of this node, one of: %s\n' {{ node_types | map(attribute="name") | join(", ") }} >&2; exit 2 ;;
esac
{% else %}
watts={{ node_types[0].cap_w | int }}
{% endif %}

{% include "device_limit.sh" %}
