{% if device == "gpu" %}
# nvidia-smi rejects a limit outside the card's range. `nvidia-smi -q -d POWER` shows that range, and the default.
gpus=$(nvidia-smi --query-gpu=index --format=csv,noheader)
for gpu in $gpus; do
    nvidia-smi -i "$gpu" -pm 1  # without persistence mode, the limit is reset when the driver unloads
    nvidia-smi -i "$gpu" -pl "$watts"
done
{% else %}
# Only packages: their sub-zones, and the platform's zone, overlap them.
# A package with several dies has a zone package-N-die-M for each, and they share its limit equally.
packages=$(grep -l '^package-' "${POWERCAP:-/sys/class/powercap}"/intel-rapl:*/name)
for name in $packages; do
    zone=${name%/name}
    package=$(sed 's/-die-[0-9]*$//' "$name")
    die_count=$(cat "${zone%/*}"/intel-rapl:*/name | grep -cE "^$package(-die-[0-9]+)?\$")
    limit_uw=$((watts * 1000000 / die_count))
    echo "$zone: from $(cat "$zone/constraint_0_power_limit_uw") to $limit_uw uW"
    echo "$limit_uw" > "$zone/constraint_0_power_limit_uw"
    echo 1 > "$zone/enabled"
done
{% endif %}
