"""Serializes records as the result cache does."""

from flows.records import Record


def copy_via_json(record):
    return type(record).model_validate_json(record.model_dump_json())


def call_with_round_trip(step, *arguments):
    """Call `step`, and serialize a record that it returns, as the result cache does."""
    value = step(*arguments)
    return copy_via_json(value) if isinstance(value, Record) else value
