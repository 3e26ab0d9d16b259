"""Which nodes `dev` has had in a cluster, so that a later run can remove those that it drops.

`nodes.json` in the cluster's directory is `{"version": 1, "names": […], "loaded": false}`. The
names are the Nodes that `dev` has created itself. `loaded` says that `--load` has brought Nodes.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog
from anyio.to_thread import run_sync

from vknode.dev.dump import LOADED_SELECTOR
from vknode.dev.objects import remove
from vknode.errors import FatalError
from vknode.kube.client import Client
from vknode.kube.errors import NotFound
from vknode.kube.objects import Object, annotations_of, name_of, path_of, uid_of
from vknode.node.desired import PROVIDER_ANNOTATION
from vknode.system.files import write_atomically

log = structlog.get_logger()

_FILE = "nodes.json"


@dataclass(frozen=True)
class KeptNodes:
    """This is what `nodes.json` says."""

    names: Sequence[str] = ()
    loaded: bool = False


def read_kept_nodes(directory: Path) -> KeptNodes:
    """Return what the last run has recorded, if anything. Raises FatalError. This blocks."""
    try:
        fields = json.loads((directory / _FILE).read_bytes())
        return KeptNodes(list(fields["names"]), bool(fields["loaded"]))
    except FileNotFoundError:
        return KeptNodes()
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise FatalError(f"cannot read {directory / _FILE}: {error}") from error


async def keep_only(client: Client, directory: Path, wanted: KeptNodes) -> None:
    """Delete the last run's Nodes that are not wanted, and their pods, and record the wanted."""
    earlier = await run_sync(read_kept_nodes, directory)
    dropped = set(earlier.names) - set(wanted.names)
    if earlier.loaded and wanted.names:  # an agent with nodes of its own serves no others
        loaded = await client.get("/api/v1/nodes", {"labelSelector": LOADED_SELECTOR})
        dropped |= set(map(name_of, loaded["items"]))
    if dropped:
        await _delete(client, dropped)
        log.info("dev.nodes_removed", count=len(dropped))
    fields = {"version": 1, "names": list(wanted.names), "loaded": wanted.loaded}
    try:
        await run_sync(write_atomically, directory / _FILE, json.dumps(fields).encode())
    except OSError as error:
        raise FatalError(f"cannot write {directory / _FILE}: {error.strerror}") from error


async def _delete(client: Client, names: set[str]) -> None:
    for name in names:
        await remove(client, f"/api/v1/nodes/{name}", _has_been_served)
    # Kubernetes would delete these too, but only after a minute.
    pods = await client.get("/api/v1/pods", {"fieldSelector": "spec.nodeName!="})
    for pod in pods["items"]:
        if pod["spec"]["nodeName"] in names:
            with suppress(NotFound):
                await client.delete(path_of(pod), uid_of(pod))


def _has_been_served(node: Object) -> bool:
    return PROVIDER_ANNOTATION in annotations_of(node)
