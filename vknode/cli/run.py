"""`vknode run`, which runs the agent until a signal stops it.

The settings become a plan in `plan.py`, and the story goes on in `agent.py`.
"""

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
    """Run the agent with these flags, and return the exit code."""
    signals = Signals()
    parser = FlagParser("run", _ABOUT, Settings)
    settings = Settings(**parser.read(arguments))
    start_logging(settings, Settings, parser.ignored)

    from vknode.agent import Agent, clean_up_time  # slow, and not needed for help or a bad flag
    from vknode.plan import make_plan

    agent = Agent(make_plan(None, settings))
    signals.clean_up = clean_up_time(settings)
    signals.drain = settings.drain_timeout
    return signals.run(agent.run, hurry=agent.hurry)
