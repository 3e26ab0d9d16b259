import pytest
import structlog

from vknode.telemetry.logs import configure_logs


@pytest.mark.parametrize("style", ["console", "json"])
def test_a_value_cannot_forge_a_line_or_steer_the_terminal(capsys, style):
    configure_logs("info", style)
    structlog.get_logger().info("an.event", error="one\ntwo", other="\x1b[2J")
    structlog.get_logger().debug("hidden")
    (line,) = capsys.readouterr().err.splitlines()
    assert "\x1b" not in line
