"""An operator that answers each Greeting in its status."""

import kopf


@kopf.on.login()
def login(**arguments):
    return kopf.login_via_client(**arguments)  # the official client's in-cluster configuration


@kopf.on.create("greetings")
def reply(spec, **_):
    return f"Hello, {spec['to']}"
