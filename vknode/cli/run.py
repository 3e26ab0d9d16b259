"""`vknode run`."""

from collections.abc import Sequence

from vknode.cli.flags import FlagParser
from vknode.cli.process import Signals, start_logging
from vknode.settings.model import Settings

SUMMARY = "Run the agent against a cluster."
_ABOUT = f"""{SUMMARY}

Examples:
  vknode run --provider process --node-name laptop
  vknode run --provider mock --nodes 100 --capacity cpu=8,memory=32Gi"""


def main(arguments: Sequence[str]) -> int:
    signals = Signals()
    settings = Settings(**FlagParser("run", _ABOUT, Settings).read(arguments))
    start_logging(settings, Settings)

    from vknode.agent import deletion_time, serve  # slow, and not needed for help or a bad flag

    if settings.delete_node_on_exit and (settings.nodes or settings.node_groups):
        signals.clean_up = deletion_time(settings)
    return signals.run(lambda: serve(settings=settings))
