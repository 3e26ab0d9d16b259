"""The pod of `pod.json`, and the states of `state.json`. The provider has their other halves."""

import json
from base64 import b64decode
from collections.abc import Mapping, Sequence
from dataclasses import fields
from datetime import datetime
from functools import partial
from typing import Any

from vknode.contract.pod import Container, File, Mount, Pod, Volume, containers_of
from vknode.contract.state import Ended, Present, Running


def pod_from(staged: dict[str, Any], addresses: Sequence[str]) -> Pod:
    """The agent could not know the pod's address, and has left a placeholder for it."""
    text = json.dumps(staged["containers"]).replace(staged["address"], ",".join(addresses))
    resolved, manifest = json.loads(text), staged["manifest"]

    def container(spec: dict[str, Any]) -> Container:
        given = resolved[spec["name"]]
        given |= {"mounts": [Mount(**mount) for mount in given["mounts"]]}
        return Container(name=spec["name"], image=spec["image"], manifest=spec, **given)

    containers = list(map(container, containers_of(manifest)))
    inits = len(manifest["spec"].get("initContainers", ()))
    return Pod(
        **{name: manifest["metadata"][name] for name in ("namespace", "name", "uid")},
        init_containers=containers[:inits],
        containers=containers[inits:],
        volumes={name: _volume(**volume) for name, volume in staged["volumes"].items()},
        pull_credentials=(),
        config_maps={},
        secrets={},
        manifest=manifest,
        hostname=staged["hostname"],
        _place=partial(pod_from, staged),
        _addresses=addresses,
    )


def _volume(kind: str, source: dict[str, Any], files: dict[str, tuple[str, int]]) -> Volume:
    decoded = {path: File(data=b64decode(data), mode=mode) for path, (data, mode) in files.items()}
    return Volume(kind=kind, source=source, files=decoded)


def encoded(state: Present) -> dict[str, Any]:
    kind = next((k.__name__ for k in (Running, Ended) if isinstance(state, k)), "Waiting")
    values = {field.name: getattr(state, field.name) for field in fields(state)}
    return {"kind": kind} | {name: _plain(value) for name, value in values.items()}


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: encoded(state) for name, state in value.items()}
    if isinstance(value, Ended):
        return encoded(value)
    return value.isoformat() if isinstance(value, datetime) else value
