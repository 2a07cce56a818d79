"""A pytest plugin that orders the test files, and keeps those that share an expensive resource in one worker."""

import pytest
from xdist.scheduler import LoadFileScheduling

# Each group runs in one worker, so that its session-scoped resource is created once.
FILE_GROUPS = {
    "trained_forecaster": (
        "tests/forecast/test_causality.py",
        "tests/forecast/test_forecasts.py",
        "tests/forecast/test_models.py",
        "tests/forecast/test_storage.py",
    ),
    "temporary_server": (
        "tests/flows/ingest/prometheus/test_faults.py",
        "tests/flows/orchestration/test_cache.py",
        "tests/flows/orchestration/test_credentials.py",
        "tests/flows/sweep/test_sweep.py",
    ),
}
# The demo compiles every engine, while the other workers run tests that use none. Then long files precede short ones,
# so that the workers finish together. The temporary server starts late, because it polls until its worker exits.
PATH_ORDER = (
    "tests/end_to_end/test_example.py",
    "tests/forecast",
    "tests/flows/ingest",
    "tests/end_to_end",
    "tests/flows/orchestration",
    "tests/flows",
    "temporary_server",
    "",
)


def get_work_unit(node_id):
    """Return the name of the test's group in `FILE_GROUPS`, or otherwise the path of its file."""
    path = node_id.partition("::")[0]
    return next((name for name, paths in FILE_GROUPS.items() if path in paths), path)


def get_order_index(item):
    unit = get_work_unit(item.nodeid)
    key = unit if unit in PATH_ORDER else item.nodeid
    return next(index for index, prefix in enumerate(PATH_ORDER) if key.startswith(prefix))


class FileGroupScheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        return get_work_unit(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return FileGroupScheduling(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=get_order_index)
