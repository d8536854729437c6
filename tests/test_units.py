import pytest

from gpuflow.units import format_seconds


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(None, "-"), (0, "0 s"), (0.0123, "12.3 ms"), (119, "119 s"), (9000, "2.5 h"), (3600 * 1234.4, "1,234 h")],
)
def test_times_are_written_without_exponents(seconds, text):
    assert format_seconds(seconds) == text
