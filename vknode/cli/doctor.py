"""`vknode doctor`."""

from collections.abc import Sequence

from vknode.cli.flags import FlagParser
from vknode.cli.process import INTERRUPTED, Signals, start_logging
from vknode.settings.model import Settings

SUMMARY = "Check the settings of `run` against the cluster, changing nothing."
_ABOUT = f"""{SUMMARY}

Example:
  vknode doctor --provider slurm --provider-config slurm.yaml"""


def main(arguments: Sequence[str]) -> int:
    signals = Signals(INTERRUPTED)
    settings = Settings(**FlagParser("doctor", _ABOUT, Settings).read(arguments))
    start_logging(settings.model_copy(update={"log_level": "warning"}), Settings)

    from vknode.doctor.checks import Finding, run_checks  # slow, and not needed for help

    levels = set()

    def show(finding: Finding) -> None:
        levels.add(finding.level)
        print(f"{finding.level:6}{finding.subject:15}{finding.text}", flush=True)
        if finding.fix:
            print(f"{'':21}fix: {finding.fix}", flush=True)

    async def run() -> int:
        await run_checks(settings, show)
        return int("FAIL" in levels)

    return signals.run(run)
