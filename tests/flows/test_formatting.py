import pytest

from flows.formatting import format_duration


@pytest.mark.parametrize(("duration_s", "expected"), [(0.9994, "999 ms"), (0.9999, "1.00 s"), (1.2, "1.20 s")])
def test_duration_is_rounded_before_unit_is_selected(duration_s, expected):
    assert format_duration(duration_s) == expected
