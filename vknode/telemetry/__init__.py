"""What the agent tells its operator: logs, metrics, traces and health.

- `logs.py` sets up the log, and `failures.py` keeps a lasting failure from flooding it. Start here.
- `metrics.py` declares every metric, and `health.py` serves them beside the agent's own probes.
- `traces.py` traces each pod's start, through `otel.py` if OpenTelemetry is installed.
- `watchdog.py` reports code that blocks the event loop.
"""
