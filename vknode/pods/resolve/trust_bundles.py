"""This module reads the ClusterTrustBundles that a projected volume asks for.

The API is GA from Kubernetes 1.37, and earlier servers have it in other versions, if at all.
"""

import json
import re

from vknode.kube.client import Client
from vknode.kube.objects import Object, name_of
from vknode.pods.resolve.sources import VolumeNotReady

_VERSIONS = ("v1", "v1beta1", "v1alpha1")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


def key_of(projection: Object) -> str:
    """Return a text that is the same for projections which ask for the same."""
    return json.dumps(projection, sort_keys=True)


async def read_into(files: dict[str, bytes], client: Client, projection: Object) -> None:
    """Store a projection's certificates under its key. Raises VolumeNotReady or ApiError.

    A pod keeps those of a required bundle that has been deleted, as it keeps a ConfigMap's files.
    """
    key = key_of(projection)
    bundles = await _selected(client, projection)
    if not bundles and not projection.get("optional"):
        if key in files:
            return
        wanted = projection.get("name") or f"of the signer {projection.get('signerName')}"
        raise VolumeNotReady(f"there is no ClusterTrustBundle {wanted} that the pod selects")
    certificates = []
    for bundle in sorted(bundles, key=name_of):
        certificates += _CERTIFICATE.findall(bundle["spec"]["trustBundle"])
    files[key] = "".join(f"{certificate}\n" for certificate in dict.fromkeys(certificates)).encode()


async def _selected(client: Client, projection: Object) -> list[Object]:
    for version in _VERSIONS:
        collection = f"/apis/certificates.k8s.io/{version}/clustertrustbundles"
        if await client.find(f"{collection}?limit=1"):
            break
    else:
        return []

    if projection.get("name"):
        found = await client.find_by_name(collection, projection["name"])
        return [found] if found else []
    if "labelSelector" not in projection:  # which selects nothing, unlike an empty one
        return []
    query = {
        "fieldSelector": f"spec.signerName={projection['signerName']}",
        "labelSelector": _as_text(projection["labelSelector"]),
    }
    listed = await client.get(collection, query)
    return list(listed["items"] or ())


def _as_text(selector: Object) -> str:
    """Spell a label selector as a query takes it."""
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for expression in selector.get("matchExpressions", ()):
        key = expression["key"]
        match expression["operator"]:
            case "Exists":
                terms.append(key)
            case "DoesNotExist":
                terms.append(f"!{key}")
            case operator:
                terms.append(f"{key} {operator.lower()} ({','.join(expression['values'])})")
    return ",".join(terms)
