"""Reads a network from a table of cables: `from,from_type,to,to_type` and, optionally, `gbps`."""

from pathlib import Path

import networkx as nx
import numpy as np

from flows.errors import InputError
from flows.ingest.tables.cells import NumberFormat
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.option_check import check_file_options, reject_unit
from simcore.cluster import MAX_CABLES

_ENDPOINT_COLUMNS = [("from", "from_type"), ("to", "to_type")]


@check_file_options
def read_topology(
    path: Path, types: list[str], format_options: NumberFormat | None = None
) -> tuple[nx.Graph, list[str]]:
    """Return the network graph and notes. Each node has a `type` from `types`, and each edge has `gbps` or None."""
    reject_unit(path)
    table = read_table(path, [*_ENDPOINT_COLUMNS[0], *_ENDPOINT_COLUMNS[1], "gbps"], format_options)
    if len(table) > MAX_CABLES:
        raise InputError(
            f"The table has {len(table):,} cables; the limit is {MAX_CABLES:,}. Plan a part of the site.", file=path
        )
    graph, endpoints = nx.Graph(), []
    types_by_casefold = {name.casefold(): name for name in types}
    for node_column, type_column in ([table.require_column(name) for name in end] for end in _ENDPOINT_COLUMNS):
        endpoints.append(table.read_text(node_column))
        table.raise_if_invalid(
            endpoints[-1] == "", node_column, "names no server or switch. Fill it in, or remove the row"
        )
        for row, (node, type_name) in enumerate(zip(endpoints[-1], table.read_text(type_column), strict=True)):
            node_type = type_name if type_name in types else types_by_casefold.get(type_name.casefold())
            if node_type is None:
                raise table.make_cell_error(
                    row, type_column, f"is not a known type. Use one of {', '.join(types)}, or define it"
                )
            graph.add_node(node)
            if graph.nodes[node].setdefault("type", node_type) != node_type:
                raise table.make_cell_error(
                    row, type_column, f"differs from the type that {node} has elsewhere. Give it one"
                )
    rates = np.full(len(table), np.nan)
    if column := table.find_column("gbps"):
        rates = table.read_numbers(column, allow_missing=True)
        table.raise_if_invalid(
            (rates < 1e-6) | (rates > 1e6), column, "is not a valid speed in Gbit/s. Correct it, or leave it empty"
        )
    for row, (source, target, gbps) in enumerate(zip(*endpoints, rates.tolist(), strict=True)):
        if graph.has_edge(source, target):
            raise table.make_cell_error(
                row, table.require_column("from"), f"has a second cable to {target}. List one, with their total gbps"
            )
        graph.add_edge(source, target, gbps=None if np.isnan(gbps) else gbps)
    return graph, table.notes
