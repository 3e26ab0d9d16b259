"""The files by which a pod's runner and its tasks talk, on the shared file system. This blocks.

Each attempt at the main container has a directory `tasks` beside its log:

    plan.json       by the runner, before `srun`: a `StepPlan`
    term, kill      by the runner: empty files that ask every task for that signal
    failed          by the first task that fails: an empty file, which ends the other tasks
    failure.json    by that task: its exit code, reason and message
    interrupted     by a task or runner that Slurm has sent SIGTERM: an empty file, which precedes
                    its `term` or `failed`
    message         by rank 0, if it succeeds: its termination message
    nodes/N/        one node's own files, which no other node reads:
      share.json    by whoever keeps the pod's volumes there: a `NodeShare`
      done-RANK     by each task, once it no longer uses the volumes

A job's runner and its tasks are always of one release. No file here holds a Secret.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from vknode.contract.pod import Mount
from vknode.contract.state import Ended
from vknode.providers.slurm.site.directory import SiteDirectory

TERM = "term"
KILL = "kill"
FAILED = "failed"
INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class StepPlan:
    """This is what every task must know, beside `pod.json` and Slurm's variables."""

    runner_node: str
    """This is Slurm's name for the node of the runner, where rank 0 must be."""
    address: str
    """This is the pod's address, which is that of its first node."""
    master_address: str
    master_port: int
    per_node: int


@dataclass(frozen=True)
class NodeShare:
    """This is what the tasks on one node have in common."""

    scratch: Path
    mounts: Sequence[Mount]


class StepDirectory(SiteDirectory):
    """This is the directory `tasks` of one attempt."""

    def store_plan(self, plan: StepPlan) -> None:
        self.store("plan.json", {"plan": asdict(plan)})

    def plan(self) -> StepPlan:
        stored = self.load("plan.json")
        if not stored:
            raise FileNotFoundError(f"{self.path} has no plan: is `workDir` shared with this node?")
        return StepPlan(**stored["plan"])

    def record_failure(self, end: Ended) -> None:
        """Record how a task has failed, unless another has done so first."""
        try:
            (self.path / FAILED).touch(exist_ok=False)
        except FileExistsError:
            return
        fields = {"exit_code": end.exit_code, "reason": end.reason, "message": end.message}
        self.store("failure.json", {"end": fields})

    def failure(self) -> Ended | None:
        stored = self.load("failure.json")
        return Ended(**stored["end"]) if stored else None

    def node(self, number: int) -> "NodeDirectory":
        """Return the directory of the node with this number, which is made if it is missing."""
        path = self.path / "nodes" / str(number)
        path.mkdir(exist_ok=True)
        return NodeDirectory(path)


class NodeDirectory(SiteDirectory):
    """This holds the files of the tasks on one node."""

    def store_share(self, share: NodeShare) -> None:
        mounts = [asdict(mount) | {"local_path": str(mount.local_path)} for mount in share.mounts]
        self.store("share.json", {"scratch": str(share.scratch), "mounts": mounts})

    def share(self) -> NodeShare | None:
        stored = self.load("share.json")
        if not stored:
            return None
        mounts = []
        for fields in stored["mounts"]:
            fields["local_path"] = Path(fields["local_path"])
            mounts.append(Mount(**fields))
        return NodeShare(Path(stored["scratch"]), mounts)

    def mark_done(self, rank: int) -> None:
        (self.path / f"done-{rank}").touch()

    def count_done(self) -> int:
        return sum(name.startswith("done-") for name in self.names())
