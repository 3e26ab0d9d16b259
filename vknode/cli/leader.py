"""`vknode leader`."""

from collections.abc import Sequence

from vknode.cli.flags import FlagParser
from vknode.cli.process import INTERRUPTED, Signals
from vknode.settings.model import Settings, setting
from vknode.settings.types import Interval

SUMMARY = "Name the pod that holds a node's leader lease."
_ABOUT = f"""{SUMMARY}

Example:
  vknode leader --node-name vknode --leader-elect-namespace vknode"""
_USED = ("config", "kubeconfig", "context", "node_name", "leader_elect_namespace")


class LeaderSettings(Settings):
    wait: Interval = setting("30s", "How long to wait for a renewal.")
    selector: str | None = setting(None, "A label selector that the holder must match.")


def main(arguments: Sequence[str]) -> int:
    signals = Signals(INTERRUPTED)
    unused = Settings.model_fields.keys() - set(_USED)
    given = LeaderSettings(**FlagParser("leader", _ABOUT, LeaderSettings, unused).read(arguments))

    from vknode.node.leader import find_leader  # slow, and not needed for help or a bad flag

    async def show() -> None:
        namespace, cluster = given.leader_elect_namespace, (given.kubeconfig, given.context)
        print(await find_leader(given.node_name, namespace, given.selector, given.wait, *cluster))

    return signals.run(show)
