import pytest


@pytest.mark.parametrize(
    ("line", "message"),
    [("eval", "Missing argument"), ("eval a b --los x", "No such option: --los"), ("evl", "No such command")],
)
def test_usage_error_prints_one_line(command, line, message):
    assert message in command.run_invalid(line)


@pytest.mark.parametrize("size", ["1KiB", "2GiB"])
def test_stream_window_out_of_range_is_rejected(command, size):
    assert "between 64KiB and 1GiB" in command.run_invalid(
        f"serve --listen 127.0.0.1:0 --stream-window {size}"
    )
