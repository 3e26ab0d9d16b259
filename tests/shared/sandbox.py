"""What a pod of `process` can reach of its host, with a root agent and with an ordinary user's."""

from tests.support.space import waiting

NEVER = {"restartPolicy": "Never"}


def mount(name, path=None):
    return {"volumeMounts": [{"name": name, "mountPath": path or f"/{name}"}]}


def test_allowed_host_paths_admit_what_is_below_them_and_no_link_leads_out(host):
    allowed, outside = host.directory / "allowed", host.directory / "allowed-not"
    allowed.mkdir()
    outside.mkdir()
    (allowed / "link").symlink_to(outside)
    host.start(allowedHostPaths=[f"{allowed}/"])
    for name, path in (("in", allowed / "new"), ("out", outside), ("link", allowed / "link/new")):
        volumes = [{"name": "v", "hostPath": {"path": str(path), "type": "DirectoryOrCreate"}}]
        host.run(host.sh("touch /v/file", **mount("v")), name=name, volumes=volumes, **NEVER)
    host.space.wait_phase("Succeeded", "in")
    for name in ("out", "link"):
        assert "`allowedHostPaths`" in waiting(host.space.wait_reason("Refused", name))["message"]
    assert ((allowed / "new/file").exists(), list(outside.iterdir())) == (True, [])
