"""A Node's Lease is its heartbeat, and the place where those who would serve the Node meet.

Start with `renewer.py`, which writes the heartbeat. A Lease's `holderIdentity` is always the name
of its Node, so it does not say who renews. Three schemes make up for that. Each signs our renewals
with an annotation of its own, and inspects every Lease that the renewer reads.

|            | `duplicates.py`         | `handover.py`             | `claim.py`                |
|------------|-------------------------|---------------------------|---------------------------|
| Question   | Two agents keep         | May this agent work on    | Does a kubelet serve this |
|            | renewing. Which leaves? | the node's pods yet?      | Node right now?           |
| Annotation | `vknode/agent`          | `vknode/instance`         | `vknode/renewal`          |
| It holds   | A rank, which is higher | The instance that has the | A copy of the renewal's   |
|            | for the later agent     | pods, and its duration    | own time                  |
| Applies    | To every node           | To every node             | With `--manage-nodes`     |
| Holds back | Nothing                 | Pods and the status       | Even the first renewal    |
| We give up | On the earlier agent's  | If we have been replaced  | On a renewal without that |
|            | second renewal          | while we were silent      | copy, unless it is stale  |

Suppose that agent B starts on a node that agent A has been serving. B renews at once, with a rank
above A's, so the Node never lacks a heartbeat. But B leaves A's instance on the Lease, and the pods
alone. If A is alive, it goes on renewing, and B leaves (duplicates). If A stays silent for its
lease duration, B writes its own instance and takes the pods. Should A wake after that, it finds
that it has been replaced, and leaves (handover). Had A been a kubelet, on a Node that B was told to
manage, B would not have renewed at all (claim).

A scheme gives up by raising FatalError. That ends an agent that creates its Nodes, while
`node/managed.py` only leaves that one Node alone. With `--enable-node-lease=false` there is no
Lease, and none of the three applies. The Lease of `node/election.py` is a different object.
"""

from vknode.node.lease.renewer import LEASES, LeaseRenewer, LeaseTiming

__all__ = ["LEASES", "LeaseRenewer", "LeaseTiming"]
