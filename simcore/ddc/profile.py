"""The description of a disaggregated data center and its services."""

from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from simcore.frozen import Frozen, NonNegative, Positive

MAX_SWITCHES = 144
MAX_LINKS = 600
MAX_RESOURCES = 1 << 14
MAX_SERVICES = 32
MAX_CHAIN = 16

NO_POOL = "none"

Lanes = Annotated[int, Field(ge=1, le=1000)]


class Watts(Frozen):
    """The power of one resource in watts when it is running a request, allocated but idle, and free."""

    busy: NonNegative
    idle: NonNegative
    asleep: NonNegative

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if not self.asleep <= self.idle <= self.busy:
            raise ValueError(
                f"watts must not fall from asleep to idle to busy; got asleep={self.asleep:g}, idle={self.idle:g} and "
                f"busy={self.busy:g}"
            )
        return self


class PoolType(Frozen):
    """A type of resource pool.

    Attributes:
        kind: Whether the resources are compute or memory.
        size: The number of resources in a pool.
        ghz: The clock frequency in gigahertz, for a compute pool only.
        watts: The power of one resource.
    """

    kind: Literal["compute", "memory"]
    size: int = Field(ge=1)
    ghz: Positive | None = None
    watts: Watts

    @model_validator(mode="after")
    def _check_frequency(self) -> Self:
        if (self.ghz is None) == (self.kind == "compute"):
            raise ValueError(
                f"ghz must be set for a compute pool and unset for a memory pool; got kind={self.kind!r} and "
                f"ghz={self.ghz}"
            )
        return self


class Link(Frozen):
    """A connection between two switches. `lanes` and `propagation_s` default to the network's values."""

    ends: tuple[str, str]
    lanes: Lanes | None = None
    propagation_s: NonNegative | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_pair(cls, value: Any) -> Any:
        return {"ends": value} if isinstance(value, list | tuple) else value


class Network(Frozen):
    """The packet network, defined either by `torus` and `pools` or by `switches` and `links`.

    Attributes:
        torus: The numbers of rows and columns of a torus.
        pools: The pool types that alternate on the torus.
        switches: The pool type of each switch, by switch name.
        links: The links between `switches`.
        lanes: The number of parallel cables in a link (J).
        gbps: The bandwidth in gigabits per second.
        propagation_s: The propagation delay of a link, in seconds.
        packet_s: A switch's processing time for one packet, in seconds (T^H).
        switch_w: The power of one switch, in watts.
    """

    torus: tuple[Annotated[int, Field(ge=1)], Annotated[int, Field(ge=1)]] | None = None
    pools: tuple[str, ...] = ()
    switches: dict[str, str] = {}
    links: tuple[Link, ...] = Field(default=(), max_length=MAX_LINKS)
    lanes: Lanes = 1
    gbps: Positive
    propagation_s: NonNegative = 0.0
    packet_s: Positive
    switch_w: NonNegative = 0.0

    @model_validator(mode="after")
    def _check_topology(self) -> Self:
        set_keys = [key for key in ("torus", "pools", "switches", "links") if getattr(self, key)]
        if set_keys not in (["torus", "pools"], ["switches", "links"]):
            raise ValueError(f"set either torus and pools, or switches and links; got {set_keys}")
        switch_count = self.torus[0] * self.torus[1] if self.torus else len(self.switches)
        if switch_count > MAX_SWITCHES:
            raise ValueError(
                f"the network has {switch_count:,} switches, over the limit of {MAX_SWITCHES}. Plan each part "
                "separately"
            )
        linked_pairs = set()
        for link in self.links:
            if unknown := [end for end in link.ends if end not in self.switches]:
                raise ValueError(f"a link ends at the unknown switch '{unknown[0]}'. Add it to switches")
            if link.ends[0] == link.ends[1] or frozenset(link.ends) in linked_pairs:
                raise ValueError(
                    f"the link {list(link.ends)} is a self-loop or comes twice in links. Use lanes for parallel cables"
                )
            linked_pairs.add(frozenset(link.ends))
        return self

    def expand_topology(self) -> tuple[dict[str, str], tuple[Link, ...]]:
        """Return the pool type of each switch and the links, generating both for a torus."""
        if not self.torus:
            return self.switches, self.links
        rows, columns = self.torus
        names = {(row, column): f"r{row}c{column}" for row, column in product(range(rows), range(columns))}
        pairs = {
            (min(name, other), max(name, other))
            for (row, column), name in names.items()
            for other in (names[(row + 1) % rows, column], names[row, (column + 1) % columns])
            if other != name
        }
        switches = {name: self.pools[sum(coordinates) % len(self.pools)] for coordinates, name in names.items()}
        return switches, tuple(Link(ends=pair) for pair in sorted(pairs))


class MicroService(Frozen):
    """The work of one request to a micro-service.

    Attributes:
        clocks: The number of CPU clock cycles.
        faults: The number of page faults.
        pages_per_fault: The number of pages that each fault transfers.
        writes_per_s: The packets per second sent to memory while it runs.
        reads_per_s: The packets per second received from memory while it runs.
        input_bytes: The input size in bytes.
        output_bytes: The output size in bytes.
    """

    clocks: Positive
    faults: NonNegative = 0.0
    pages_per_fault: NonNegative = 1.0
    writes_per_s: NonNegative = 0.0
    reads_per_s: NonNegative = 0.0
    input_bytes: NonNegative = 0.0
    output_bytes: NonNegative = 0.0


class Service(Frozen):
    """A chain of micro-services with a latency limit.

    Attributes:
        chain: The names of the micro-services, in execution order.
        limit_s: The latency limit in seconds.
        standard_per_s: The reference request rate from which its thresholds are derived, per second.
        standard_packets_per_s: The reference link traffic from which its thresholds are derived, per second.
        share: Its weight when one demand series is split among the services.
    """

    chain: tuple[str, ...] = Field(min_length=1, max_length=MAX_CHAIN)
    limit_s: Positive
    standard_per_s: Positive
    standard_packets_per_s: NonNegative
    share: Positive = 1.0


class Profile(Frozen):
    """The hardware and services of a disaggregated data center.

    Attributes:
        network: The switches and links.
        pool_types: The pool types by name.
        micro_services: The micro-services by name.
        services: The services by name.
        page_bytes: The page size in bytes.
        start_s: The start-up time of a worker, in seconds.
        give_up_s: The timeout in seconds from a request's arrival, after which it is dropped from a queue.
        variation: The coefficient of variation of run times: 0 is constant and 1 is exponential.
    """

    network: Network
    pool_types: dict[str, PoolType] = Field(max_length=MAX_SWITCHES)
    micro_services: dict[str, MicroService]
    services: dict[str, Service] = Field(min_length=1, max_length=MAX_SERVICES)
    page_bytes: Positive = 4096
    start_s: float = Field(default=0.0, ge=0, le=3600)
    give_up_s: float = Field(default=10.0, gt=0, le=3600)
    variation: float = Field(default=1.0, ge=0, le=1)

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        types = self.network.expand_topology()[0].values()
        if unknown := [name for name in types if name not in (*self.pool_types, NO_POOL)]:
            raise ValueError(
                f"the network has a pool of the unknown type '{unknown[0]}'. Add it to pool_types, or use '{NO_POOL}'"
            )
        pools = [self.pool_types[name] for name in types if name in self.pool_types]
        if len({pool.kind for pool in pools}) < 2:
            raise ValueError(
                f"the network needs both a compute pool and a memory pool, but has the pool types {sorted(set(types))}"
            )
        if (resource_count := sum(pool.size for pool in pools)) > MAX_RESOURCES:
            raise ValueError(f"the pools have {resource_count:,} resources, over the limit of {MAX_RESOURCES:,}")
        for name, service in self.services.items():
            if unknown := [step for step in service.chain if step not in self.micro_services]:
                raise ValueError(f"the chain of '{name}' has the unknown step '{unknown[0]}'. Add it to micro_services")
            if service.limit_s >= self.give_up_s:
                raise ValueError(
                    f"limit_s of '{name}' is {service.limit_s:g} s, and give_up_s is {self.give_up_s:g} s. Set "
                    "give_up_s above limit_s"
                )
        return self
