"""Initializes a services engine from a system."""

from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from simcore.arrays import Ints
from simcore.cluster import Cluster
from simcore.hardware import ALWAYS_ON, ServerType, Timers
from simcore.jit import NONE, allocate_record, fill_fields
from simcore.linked_list import EMPTY_LIST
from simcore.services.state import ROUTE_BLOCK_BITS, Engine
from simcore.sleep_sequences import (
    SequenceSpec,
    build_card_sequence,
    build_chassis_sequence,
    build_port_sequence,
    build_server_sequence,
    fill_ledger,
)
from simcore.system import System


class DeviceTypes(NamedTuple):
    """The distinct device types of a cluster. Devices of one type share a sleep sequence.

    The ledger orders both its devices and its sequences as servers, cables, cards and chassis.
    """

    servers: list[tuple[str, ServerType]]
    cables: list[tuple[str, float, float]]  # name, active watts, wake time
    switches: list[int]  # index of one switch of each type
    sequence_indices: Ints  # by device

    def build_sequences(self, cluster: Cluster, timers: Timers) -> list[SequenceSpec]:
        """Return the sleep sequence of each device type under `timers`, in ledger order."""
        if not timers.wake_above_flows:  # the first flow would end every hold-off
            timers = timers.model_copy(update={"card_hold_off_s": 0.0, "port_hold_off_s": 0.0})
        switches = [(cluster.switch_type_names[index], cluster.switch_types[index]) for index in self.switches]
        return [
            *(build_server_sequence(*device_type, timers) for device_type in self.servers),
            *(build_port_sequence(*device_type, timers) for device_type in self.cables),
            *(build_card_sequence(*device_type, timers) for device_type in switches),
            *(build_chassis_sequence(*device_type, timers) for device_type in switches),
        ]


@lru_cache(maxsize=4)
def classify_devices(cluster: Cluster) -> DeviceTypes:
    """Return the distinct device types of `cluster`, and the type of each device."""
    names, types = cluster.switch_type_names, cluster.switch_types
    servers, server_codes = _factorize_keys(cluster.server_type_names)
    switches, switch_codes = _factorize_keys(names)
    wake_s = np.array([*(switch_type.port_wake_s for switch_type in types), 0.0])[cluster.cable_switches].max(axis=1)
    owners = [names[b if a == NONE else a] for a, b in cluster.cable_switches.tolist()]
    cables, cable_codes = _factorize_keys(zip(owners, cluster.port_w.tolist(), wake_s.tolist(), strict=True))
    first_card = len(servers) + len(cables)
    sequence_indices = [
        server_codes,
        len(servers) + cable_codes,
        first_card + switch_codes[cluster.card_switch],
        first_card + len(switches) + switch_codes,
    ]
    return DeviceTypes(
        [(name, cluster.server_types[cluster.server_type_names.index(name)]) for name in servers],
        cables,
        [names.index(name) for name in switches],
        np.concatenate(sequence_indices),
    )


def compute_max_power_w(cluster: Cluster) -> float:
    """Return the power of `cluster` with every device in its highest power state and every core busy."""
    device_types = classify_devices(cluster)
    sequence_w = np.array(
        [
            max(sum(watts for _, watts in state.parts_w) for state in sequence.states)
            for sequence in device_types.build_sequences(cluster, ALWAYS_ON)
        ]
    )
    cores_w = sum(server_type.cores * server_type.core_w for server_type in cluster.server_types)
    return float(sequence_w[device_types.sequence_indices].sum() + cores_w)


def create_engine(system: System, timers: Timers, seed: int, start_s: float) -> Any:
    """Return an `Engine` record for `system` at time `start_s`, with all devices idle, in an array of length one."""
    memory = allocate_record(Engine)
    engine, cluster = memory[0], system.cluster
    device_types = classify_devices(cluster)
    engine["now_s"], engine["seed"] = start_s, np.random.default_rng(seed).integers(1 << 62)
    engine["sender"] = engine["free_job"] = engine["free_transfer"] = NONE
    engine["wake_above_flows"], engine["quiet_below_flows"] = timers.wake_above_flows, timers.quiet_below_flows
    engine["stride"] = max(len(service.job.tasks) for service in system.services)
    fill_ledger(engine["ledger"], device_types.build_sequences(cluster, timers), device_types.sequence_indices, start_s)
    _write_servers(engine, system, device_types)
    _write_network(engine, cluster)
    for index in range(len(system.services)):
        _write_service(engine["services"][index], system, index)
    return memory


def _write_servers(engine: Any, system: System, device_types: DeviceTypes) -> None:
    cluster = system.cluster
    engine["server_count"] = count = len(cluster.servers)
    servers = engine["servers"][:count]
    servers["rack"], servers["nic_rate"], servers["queue"] = cluster.rack_of, cluster.nic_rate, EMPTY_LIST
    servers["type_index"] = device_types.sequence_indices[:count]
    servers["pools"] = (1 << np.arange(len(system.pools))) @ system.pools
    for field in ("cores", "speed", "peak_w", "core_w"):
        servers[field] = np.array([getattr(server_type, field) for _, server_type in device_types.servers])[
            servers["type_index"]
        ]


def _write_network(engine: Any, cluster: Cluster) -> None:
    cable_count, card_count = len(cluster.cable_rate), len(cluster.card_switch)
    links = engine["network"]["links"][: 2 * cable_count]
    links["capacity"] = links["level"] = cluster.cable_rate.repeat(2)
    links["first"] = NONE
    cables, cards = engine["cables"][:cable_count], engine["cards"][:card_count]
    cables["device"] = len(cluster.servers) + np.arange(cable_count)
    cables["cards"], cables["switches"] = cluster.cable_cards, cluster.cable_switches
    first_card = len(cluster.servers) + cable_count
    cards["device"] = first_card + np.arange(card_count)
    cards["chassis"] = first_card + card_count + cluster.card_switch
    active_w = np.array(
        [
            switch_type.chassis_w + switch_type.chassis_card_w + switch_type.card_w
            for switch_type in cluster.switch_types
        ]
    )
    cards["active_w"] = active_w[cluster.card_switch]
    off_states = np.array([len(switch_type.sleep) for switch_type in cluster.switch_types])
    cards["off_state"] = cards["sleep_limit"] = off_states[cluster.card_switch]
    engine["switch_states"]["uplink"][: len(cluster.switches)] = cluster.uplinks
    blocks, offsets = _deduplicate_route_blocks(cluster)
    engine["blocks_per_rack"], next_hops = len(blocks) // cluster.rack_count, cluster.routes[1]
    heads = cluster.link_tail[next_hops ^ 1]
    fill_fields(engine, route_blocks=blocks, route_offsets=offsets, exits=next_hops, exit_heads=heads)


@lru_cache(maxsize=4)
def _deduplicate_route_blocks(cluster: Cluster) -> tuple[Ints, Ints]:
    """Return `Engine.route_blocks` and `Engine.route_offsets`."""
    block_size, offsets = 1 << ROUTE_BLOCK_BITS, cluster.routes[0]
    blocks = np.pad(offsets, ((0, 0), (0, -offsets.shape[1] % block_size))).reshape(-1, block_size)
    distinct_blocks, codes = _factorize_keys(block.tobytes() for block in blocks)
    return codes * block_size, np.frombuffer(b"".join(distinct_blocks), offsets.dtype).astype(np.int64)


def _write_service(spec: Any, system: System, index: int) -> None:
    job = system.services[index].job
    spec["tasks"], spec["slack_s"] = len(job.tasks), system.compute_slack_s(index)
    for field in ("spread", "exponential", "jitter", "deadline_factor"):
        spec[field] = getattr(job, field)
    min_transfer_s = {edge[:2]: system.compute_min_transfer_s(index, edge.source, edge.target) for edge in job.edges}
    edges = [
        (source, target, job.roles[role].input_bytes[parent], min_transfer_s[parent, role])
        for target, role in enumerate(job.tasks)
        for source, parent in enumerate(job.tasks)
        if parent in job.roles[role].input_bytes
    ]
    spec["edges"][: len(edges)] = np.array(edges, spec["edges"].dtype)
    edge_records, tasks = spec["edges"][: len(edges)], spec["specs"][: len(job.tasks)]
    spec["outputs"][: len(edges)] = np.argsort(edge_records["source"], kind="stable")
    for end, count, first in [("target", "inputs", "first_input"), ("source", "outputs", "first_output")]:
        tasks[count] = np.bincount(edge_records[end], minlength=len(tasks))
        tasks[first] = tasks[count].cumsum() - tasks[count]
    tasks["run_s"] = [job.roles[role].run_s for role in job.tasks]
    tasks["pool"] = [system.pool_of[index, role] for role in job.tasks]
    is_same_pool = tasks["pool"][edge_records["source"]] == tasks["pool"][edge_records["target"]]
    tasks["sent_bytes"] = np.bincount(edge_records["source"], edge_records["size_bytes"], len(tasks))
    tasks["children_s"] = np.bincount(
        edge_records["source"], np.where(is_same_pool, tasks["run_s"][edge_records["target"]], 0.0), len(tasks)
    )
    tasks["max_speed"] = [system.compute_max_speed(index, role) for role in job.tasks]


def _factorize_keys(keys: Iterable[Hashable]) -> tuple[list[Any], Ints]:
    """Return the distinct keys in order of first appearance, and each key's index among them."""
    code_by_key: dict[Hashable, int] = {}
    codes = np.array([code_by_key.setdefault(key, len(code_by_key)) for key in keys])
    return list(code_by_key), codes
