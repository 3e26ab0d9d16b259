from tests.shared.names import *  # noqa: F403
from tests.support.space import waiting


def test_without_bubblewrap_a_pod_with_names_of_its_own_is_refused(process):
    process.start(bubblewrap="/nonexistent")
    process.run(process.idler(), hostAliases=[{"ip": "127.0.0.9", "hostnames": ["a"]}])
    assert "hostAliases" in waiting(process.space.wait_reason("Refused"))["message"]
