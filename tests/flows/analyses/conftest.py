import pytest

from flows.analyses.registry import load_analysis_type
from flows.outputs.csv_encoding import serialize_csv
from flows.outputs.run_directory import serialize_json
from flows.sections import Context
from flows.settings import parse_settings


def copy_through_json(record):
    return type(record).model_validate_json(record.model_dump_json())


@pytest.fixture
def assert_round_trip():
    """Return a function that checks that serializing an analysis's traces or result changes none of its outputs."""

    def assert_outputs_equal(name, **keys):
        analysis = load_analysis_type(name)
        settings = parse_settings(analysis.config_type, keys)

        def run_analysis(traces):
            return analysis.run_analysis(analysis.load_inputs(settings, traces), Context())

        def build_outputs(result):
            tables = {file_name: serialize_csv(table) for file_name, table in result.tables.items()}
            return serialize_json(result.metrics.model_dump()), tables, result.model, analysis.build_section(result)

        traces = analysis.read_traces(settings)
        serialized_traces = traces.model_dump_json()
        result = run_analysis(traces)
        expected = build_outputs(result)
        assert traces.model_dump_json() == serialized_traces
        assert build_outputs(copy_through_json(result)) == expected
        assert build_outputs(run_analysis(copy_through_json(traces))) == expected

    return assert_outputs_equal
