# This script expires at {{ expiry }} UTC. From then on it changes and withdraws nothing.
expiry={{ expiry_s }}
now=$(date +%s)
if [ "$now" -ge "$expiry" ]; then
    echo "This plan expired at {{ expiry }} UTC, so nothing was changed. Plan again." >&2
    exit 1
fi
