"""Builds the cluster from the settings, and resolves each service's pins to servers."""

import re

import networkx as nx

from flows.errors import SettingError, suggest_name, wrap_input_errors, wrap_setting_errors
from flows.ingest.formats.topology import read_topology
from flows.settings import parse_settings, profile
from flows.workloads.services.config import Pin, Racks, ServerSettings, ServiceSettings, ServicesSettings
from simcore import topology
from simcore.cluster import Cluster
from simcore.hardware import ServerType, SwitchType
from simcore.system import Service

# Commodity switches never sleep. These values are consistent with any active power.
_UNUSED_SWITCH_KEYS = {"sleep": [{"name": "off", "power_w": 0}], "chassis_off_w": 0, "port_w": 0}


def build_cluster(settings: ServicesSettings) -> tuple[Cluster, list[str]]:
    """Build the cluster, and return it with the notes on its topology file.

    Raises:
        InputError: If the topology or a hardware type is invalid.
    """
    defaults, is_commodity = profile(settings.selected_hardware), settings.selected_hardware == "commodity"
    base = ServerType(**defaults["server_types"]["server"])
    server_types = {"server": base} | {
        name: _build_server_type(base, overrides, f"server_types.{name}", is_commodity)
        for name, overrides in settings.server_types.items()
    }
    switch_types, defaults = {}, defaults["switch_types"]
    for name in defaults | settings.switch_types:
        values = defaults.get(name, defaults["edge"]) | settings.switch_types.get(name, {})
        if is_commodity:
            values |= _UNUSED_SWITCH_KEYS
        switch_types[name] = parse_settings(SwitchType, values, f"switch_types.{name}", error=SettingError)
    for name in server_types.keys() & switch_types.keys():
        raise SettingError(f"'{name}' is the name of a server type and of a switch type. Rename one.")
    graph, notes = _build_graph(settings, [*server_types, *switch_types])
    network_key = "leaf_spine" if settings.leaf_spine else "fat_tree_k"
    with wrap_input_errors(settings.topology) if settings.topology else wrap_setting_errors(network_key):
        cluster = Cluster(graph, server_types, switch_types)
        for name, overrides in settings.server_types.items():
            for server in _list_rack_servers(cluster, overrides.racks, f"server_types.{name}.racks"):
                graph.nodes[cluster.servers[server]]["type"] = name
        # Racks have indices only in a built cluster, so assigning types by rack takes a second build.
        if any(overrides.racks for overrides in settings.server_types.values()):
            cluster = Cluster(graph, server_types, switch_types)
        _ = cluster.routes  # raises if there are too many routes
    for name in settings.server_types.keys() - set(cluster.server_type_names):
        raise SettingError("no server has this type. Give its racks, or remove it.", setting=f"server_types.{name}")
    return cluster, notes


def build_service(cluster: Cluster, name: str, entry: ServiceSettings) -> Service:
    """Build the service `name`, with its pinned roles restricted to servers of `cluster`.

    Raises:
        SettingError: If a pin names an unknown role, rack or server type.
    """
    for role in entry.pins.keys() - entry.job.roles.keys():
        hint = suggest_name(role, entry.job.roles)
        raise SettingError(f"the job of {name} has no role '{role}'. {hint}", setting="pins")
    pins = {role: _list_pinned_servers(cluster, pin, f"pins.{role}") for role, pin in entry.pins.items()}
    return Service(name, entry.job, pins)


def _build_graph(settings: ServicesSettings, type_names: list[str]) -> tuple[nx.Graph, list[str]]:
    if settings.topology:
        return read_topology(settings.topology, type_names, settings)
    if settings.leaf_spine:
        return topology.build_leaf_spine(**dict(settings.leaf_spine)), []
    return topology.build_fat_tree(settings.fat_tree_k or 0), []


def _build_server_type(base: ServerType, overrides: ServerSettings, setting: str, is_commodity: bool) -> ServerType:
    """Apply `overrides` to `base`. Unless `sleep` is set, each sleep state keeps its fraction of the idle power."""
    if overrides.load_watts and (overrides.idle_w, overrides.peak_w) != (None, None):
        raise SettingError("give either load_watts, or idle_w and peak_w.", setting=setting)
    with wrap_setting_errors(setting):
        server_type = base.fit_load_curve(overrides.load_watts) if overrides.load_watts else base
    values = overrides.model_dump(exclude_none=True, exclude={"racks", "load_watts"})
    if overrides.idle_w is not None and overrides.sleep is None:
        values["sleep"] = base.scale_sleep_states(overrides.idle_w)
    if is_commodity and overrides.sleep:  # only the deepest state is used
        values["sleep"] = overrides.sleep[-1:]
    return parse_settings(ServerType, dict(server_type) | values, setting, error=SettingError)


def _list_pinned_servers(cluster: Cluster, pin: Pin, setting: str) -> list[int]:
    if pin.type is not None and pin.type not in cluster.server_type_names:
        hint = suggest_name(pin.type, sorted(set(cluster.server_type_names)))
        raise SettingError(f"no server has the type '{pin.type}'. {hint}", setting=setting)
    servers = _list_rack_servers(cluster, pin.racks, f"{setting}.racks") if pin.racks else range(len(cluster.servers))
    return [server for server in servers if pin.type in (None, cluster.server_type_names[server])]


def _list_rack_servers(cluster: Cluster, racks: Racks, setting: str) -> list[int]:
    names, rack_indices = cluster.switches[: cluster.rack_count], set[int]()
    for rack in map(str, racks):
        bounds = re.fullmatch(r"(\d+)(?: ?- ?(\d+))?", str(names.index(rack)) if rack in names else rack)
        if not bounds or not (first := int(bounds[1])) <= (last := int(bounds[2] or first)) < len(names):
            raise SettingError(
                f"there is no rack '{rack}'. Use 0 to {len(names) - 1}, or a name such as '{names[0]}'.",
                setting=setting,
            )
        rack_indices.update(range(first, last + 1))
    return [server for server, rack in enumerate(cluster.rack_of) if rack in rack_indices]
