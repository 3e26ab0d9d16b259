"""The flags of Go's virtual-kubelet that are not just another name for one of our settings.

They let that program's arguments start an agent. `--taint` becomes a setting. The others tune parts
that vknode does not have, so they are accepted, and the command logs what to use instead. Plain
synonyms and variables are in `settings/sources.py`.
"""

import argparse
from dataclasses import dataclass, replace
from typing import Any

from vknode.errors import ConfigError
from vknode.podspec import values
from vknode.settings.sources import go_taint
from vknode.settings.types import DEFAULT_TAINT, Taint

_KLOG_SWITCHES = (
    "--klog.add_dir_header",
    "--klog.alsologtostderr",
    "--klog.legacy_stderr_threshold_behavior",
    "--klog.logtostderr",
    "--klog.one_output",
    "--klog.skip_headers",
    "--klog.skip_log_headers",
)
_KLOG_FILES = ("--klog.log_dir", "--klog.log_file")
_KLOG_OPTIONS = (
    "--klog.alsologtostderrthreshold",
    "--klog.log_backtrace_at",
    "--klog.log_file_max_size",
    "--klog.stderrthreshold",
    "--klog.v",
    "--klog.vmodule",
)
_KLOG_HINT = "logs go to standard error, as --log-level and --log-format say"
_HINTS = {
    **dict.fromkeys((*_KLOG_SWITCHES, *_KLOG_FILES, *_KLOG_OPTIONS), _KLOG_HINT),
    "--namespace": "a node runs its pods from every namespace, as in Go's virtual-kubelet",
    "--stream-creation-timeout": "a client always has 30s to open its streams",
    "--trace-exporter": "set OTEL_EXPORTER_OTLP_ENDPOINT to send traces",
    "--trace-sample-rate": "set OTEL_TRACES_SAMPLER and OTEL_TRACES_SAMPLER_ARG",
    "--trace-service-name": "set OTEL_SERVICE_NAME",
    "--trace-tag": "set OTEL_RESOURCE_ATTRIBUTES",
}
_GO_FALSE = ("0", "f", "false")  # the texts that Go reads as false, in lower case


@dataclass(frozen=True)
class IgnoredFlag:
    """This is a flag that was given and has no effect, with what holds or works here instead."""

    flag: str
    hint: str


def add_go_flags(parser: argparse.ArgumentParser) -> None:
    """Make the parser accept the flags, each under its own spelling, and hide them from help."""
    for flag in (*_HINTS, "--taint"):
        if flag in _KLOG_SWITCHES:
            parser.add_argument(flag, dest=flag, nargs="?", const="true", help=argparse.SUPPRESS)
        else:
            parser.add_argument(flag, dest=flag, help=argparse.SUPPRESS)


def translate_go_flags(given: dict[str, Any]) -> tuple[dict[str, Any], list[IgnoredFlag]]:
    """Split what the parser found into settings and ignored flags. Raises ConfigError."""
    _refuse_log_files(given)
    ignored = [IgnoredFlag(flag, _HINTS[flag]) for flag in given if flag in _HINTS]
    settings = {name: value for name, value in given.items() if name not in _HINTS}
    taint_key = settings.pop("--taint", "").strip()
    if taint_key:
        if "register_with_taints" in settings:
            raise ConfigError(
                "--taint: cannot go with --register-with-taints: list every taint in that flag"
            )
        settings["register_with_taints"] = _taint_with_key(taint_key)
    return settings, ignored


def _refuse_log_files(given: dict[str, Any]) -> None:
    """Refuse the flags under which klog writes files, since something may be waiting for those."""
    to_stderr = given.get("--klog.logtostderr", "true")
    if to_stderr.strip().lower() not in _GO_FALSE:
        return
    for flag in _KLOG_FILES:
        if given.get(flag, "").strip():
            raise ConfigError(
                f"{flag}: vknode writes no log files: drop the flag, and redirect standard error"
            )


def _taint_with_key(key: str) -> Taint:
    """Return the taint that `--taint KEY` stands for, which is the default with another key."""
    try:
        values.check_key(key)
    except ValueError as error:
        raise ConfigError(
            f"--taint: {error}: for a whole taint, use --register-with-taints KEY=VALUE:EFFECT"
        ) from None
    # In Go's virtual-kubelet the variables override this flag. The Node must get that taint.
    taint = replace(DEFAULT_TAINT, key=key)
    return go_taint(taint)
