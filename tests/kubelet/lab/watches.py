"""Copies of the cluster's pods and Events, so that many scenarios can poll at no cost."""

import json
import threading
from collections import defaultdict
from http.client import HTTPSConnection


class Watch:
    """All objects of a kind, by the namespace and name of the pod that `pod_of` finds in them."""

    def __init__(self, port, tls, kind, pod_of):
        self._pod_of, self._objects, self._lock = pod_of, defaultdict(dict), threading.Lock()
        server = HTTPSConnection("127.0.0.1", port, context=tls)
        self._thread = threading.Thread(target=self._follow, args=[server, kind], daemon=True)
        self._thread.start()

    def of_pod(self, namespace, name):
        assert self._thread.is_alive(), "a watch has failed: see lab.log"
        with self._lock:
            return list(self._objects[namespace, name].values())

    def _follow(self, server, kind):
        version = "0"
        while True:  # the API server ends a watch that falls behind
            server.request("GET", f"/api/v1/{kind}?watch=true&resourceVersion={version}")
            for change in map(json.loads, server.getresponse()):
                assert change.get("type") in ("ADDED", "MODIFIED", "DELETED"), change
                self._apply(change["type"], change["object"])
                version = change["object"]["metadata"]["resourceVersion"]
            server.close()

    def _apply(self, change, body):
        pod, uid = self._pod_of(body), body["metadata"]["uid"]
        with self._lock:
            objects = self._objects[pod.get("namespace"), pod["name"]]
            objects[uid] = body
            if change == "DELETED":
                del objects[uid]
