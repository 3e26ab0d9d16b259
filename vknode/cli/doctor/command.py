"""The command `vknode doctor`, which prints each finding of `checks.py` as soon as it is made."""

from collections.abc import Sequence

from vknode.cli.doctor.finding import Finding
from vknode.cli.flags import FlagParser
from vknode.cli.process import INTERRUPTED, Signals, start_logging
from vknode.settings.model import Settings

SUMMARY = "Check the settings of `run` against the cluster, changing nothing."
_ABOUT = f"""{SUMMARY}

Example:
  vknode doctor --provider slurm --provider-config slurm.yaml"""

_LEVEL_WIDTH = 6
_SUBJECT_WIDTH = 15


def main(arguments: Sequence[str]) -> int:
    """Check the settings that these flags give, and return 1 if a check fails."""
    signals = Signals(INTERRUPTED)
    parser = FlagParser("doctor", _ABOUT, Settings)
    settings = Settings(**parser.read(arguments))
    quiet = settings.model_copy(update={"log_level": "warning"})
    start_logging(quiet, Settings, parser.ignored)

    from vknode.cli.doctor.checks import run_checks  # slow, and not needed for help

    async def check() -> int:
        levels = set()

        def report(finding: Finding) -> None:
            levels.add(finding.level)
            _print_finding(finding)

        await run_checks(settings, report)
        return 1 if "FAIL" in levels else 0

    return signals.run(check)


def _print_finding(finding: Finding) -> None:
    columns = f"{finding.level:{_LEVEL_WIDTH}}{finding.subject:{_SUBJECT_WIDTH}}"
    print(f"{columns}{finding.text}", flush=True)
    if finding.fix:
        indent = " " * (_LEVEL_WIDTH + _SUBJECT_WIDTH)
        print(f"{indent}fix: {finding.fix}", flush=True)
