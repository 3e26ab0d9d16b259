"""What `vknode doctor` says about the cluster around the node."""

from unittest.mock import Mock

import pytest

from vknode.cli.doctor.finding import Finding
from vknode.cli.doctor.surroundings import Surroundings
from vknode.kube.cluster import identify
from vknode.kubelet_api.csr import default_signer
from vknode.kubelet_api.distrust import SIGNED_CERTIFICATE


@pytest.mark.parametrize(
    ("reported", "vendor", "signer"),
    [
        ("v1.33.5-eks-3025e55", "eks", "beta.eks.amazonaws.com/app-serving"),
        ("v1.33.5+k3s1", "k3s", "kubernetes.io/kubelet-serving"),
        ("v1.33.5-gke.1080000", "gke", "kubernetes.io/kubelet-serving"),
        ("v1.33.5", "", "kubernetes.io/kubelet-serving"),
    ],
)
async def test_the_vendor_and_its_signer_follow_from_the_version(reported, vendor, signer):
    class Server:
        async def get(self, *_):
            return {"gitVersion": reported, "metadata": {"uid": "u"}, "items": []}

        async def create(self, *_):
            return {"status": {"userInfo": {"username": "admin"}}}

    cluster = await identify(Server(), None, ["127.0.0.1"])
    assert (cluster.version, cluster.vendor) == ("v1.33.5", vendor)
    assert default_signer(cluster.vendor) == signer


@pytest.mark.parametrize(("vendor", "named"), [("eks", "EKS"), ("k3s", "k3s"), ("gke", None)])
async def test_it_names_a_vendor_that_verifies_certificates(vendor, named):
    class Server:
        async def get(self, *_):
            return {"groups": [], "items": []}

    plan = Mock(node_selector=None, tls=Mock(cert_file=None, rotate=False))
    cluster = Mock(vendor=vendor, has_kindnet=False)
    found = [finding async for finding in Surroundings(plan, Server(), cluster).findings()]
    text = f"kubectl logs and exec will fail on a self-signed certificate: {named} verifies"
    failure = Finding("FAIL", "certificate", f"{text} kubelets' certificates", SIGNED_CERTIFICATE)
    assert found == ([failure] if named else [])
