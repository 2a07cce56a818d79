"""The DDC engine's state. Policies read it; only the engine writes it."""

from typing import Annotated

import numpy as np

from simcore.ddc.center import MAX_HOPS
from simcore.ddc.profile import MAX_CHAIN, MAX_LINKS, MAX_RESOURCES, MAX_SERVICES
from simcore.events import EventQueue
from simcore.ledger import Ledger
from simcore.linked_list import LinkedList

MAX_REQUESTS = 1 << 22  # in flight; further requests are dropped on arrival
MAX_WORKERS = 2 * MAX_RESOURCES  # includes released workers that are finishing a request


class Request:
    """A request in flight."""

    arrival_s: float
    number: np.int64  # arrival sequence number
    before: int  # previous request in its queue
    after: int  # next request in its queue, or in the free list


class LinkUsage:
    """The record form of `center.LinkUsage`."""

    link: int
    packets: float
    crossings: float


class Worker:
    """One worker of a step. Its event marks the end of its start-up or of its current request."""

    step: int
    memory: int  # resource index
    compute: int  # resource index
    request: int
    before: int  # neighbours in its step's list of idle workers
    after: int
    live: bool
    released: bool
    served: int  # requests started in the current second
    local_s: float
    run_s: float  # mean run time at the current link latencies
    usage_count: int
    usage: Annotated[list[LinkUsage], 4 * MAX_HOPS]


class Resource:
    """One compute or memory resource. Its device in the ledger has the same index."""

    held: bool
    busy_w: float  # above its idle power
    busy_until_s: float


class Link:
    """A directed link, with its measured traffic and latency."""

    lanes: int
    propagation_s: float
    packets_per_s: float  # in the last second
    latency_s: float


class Step:
    """The queue and workers of one micro-service in a chain."""

    service: int
    next_step: int  # NONE for the last step
    workers: int
    run_s: float  # mean run time of its workers: T^A
    waiting: int
    queue: LinkedList  # of requests
    idle: LinkedList  # of workers, longest idle first


class Service:
    """The arrival rate estimate and the alarm of one service."""

    first_step: int
    entry_s: float
    per_s: float  # arrival rate in the last second or, after an alarm, since fill_start_s
    alarm_per_s: float  # leak rate of the bucket
    alarm_depth: float  # bucket level above which a decision is due
    bucket: float
    bucket_updated_s: float
    fill_start_s: float  # time of the last arrival at an empty bucket
    fill_count: int  # arrivals since fill_start_s


class RequestCounters:
    """The totals for the requests to one service that arrived in one second."""

    requests: int
    dropped: int
    latency_s: float  # sum over the completed requests


class Meter:
    """The cumulative resource time and energy since the start of the simulation."""

    resource_s: float
    compute_j: float
    memory_j: float


class State:
    """The complete state of a DDC simulation."""

    seed: np.int64
    start_s: float
    now_s: float
    second: int  # since start_s
    cursor: int  # index in the current chunk of arrivals
    more_arrivals: bool
    arrived: np.int64
    alarmed: int  # service index, or NONE at the end of a second
    packet_s: float
    start_up_s: float
    timeout_s: float
    variation: float
    compute_w: float  # power of busy resources above their idle power
    memory_w: float
    compute_j: float  # time integral of that power
    memory_j: float
    compute_pool_count: int  # their sleep sequences come first in the ledger
    pool_count: int
    free_request: int
    request_count: int  # high-water mark of request records
    worker_count: int  # high-water mark of worker records
    link_count: int
    step_count: int
    service_count: int
    link: Annotated[list[Link], 2 * MAX_LINKS]
    step: Annotated[list[Step], MAX_SERVICES * MAX_CHAIN]
    service: Annotated[list[Service], MAX_SERVICES]
    resource: Annotated[list[Resource], MAX_RESOURCES]
    worker: Annotated[list[Worker], MAX_WORKERS]
    request: Annotated[list[Request], MAX_REQUESTS]
    events: EventQueue
    ledger: Ledger
