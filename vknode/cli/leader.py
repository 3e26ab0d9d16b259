"""`vknode leader`, which tells a script or a person which replica of an agent leads.

`node/leader.py` does the finding, for `vknode.testing.wait_for_leader` as well.
"""

from collections.abc import Sequence

from vknode.cli.flags import FlagParser
from vknode.cli.process import INTERRUPTED, Signals
from vknode.settings.model import Settings, setting
from vknode.settings.types import Interval

SUMMARY = "Name the pod that holds a node's leader lease."
_ABOUT = f"""{SUMMARY}

Example:
  vknode leader --node-name vknode --leader-elect-namespace vknode"""
_SHARED_WITH_RUN = ("config", "kubeconfig", "context", "node_name", "leader_elect_namespace")


class LeaderSettings(Settings):
    """This adds the settings of `vknode leader` to the agent's, so that it reads the same file."""

    wait: Interval = setting("30s", "How long to wait for a renewal.")
    selector: str | None = setting(None, "A label selector that the holder must match.")


def main(arguments: Sequence[str]) -> int:
    """Print the name of the leader's pod, and return the exit code."""
    signals = Signals(INTERRUPTED)
    unused = Settings.model_fields.keys() - set(_SHARED_WITH_RUN)
    parser = FlagParser("leader", _ABOUT, LeaderSettings, without=unused)
    settings = LeaderSettings(**parser.read(arguments))

    from vknode.node.leader import find_leader  # slow, and not needed for help or a bad flag

    async def show() -> None:
        holder = await find_leader(
            settings.node_name,
            settings.leader_elect_namespace,
            settings.selector,
            settings.wait,
            settings.kubeconfig,
            settings.context,
        )
        print(holder)

    return signals.run(show)
