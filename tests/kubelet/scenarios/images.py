"""Pulling images, and what a container takes from its image."""

import json

from tests.kubelet.lab import images, layout
from tests.kubelet.manifests import encoded, env, resource, sh
from tests.kubelet.points import waiting
from tests.kubelet.scenario import DOCKER, one_pod

BACKING_OFF = waiting("ImagePullBackOff")


def app(name, **fields):
    return {"name": name, "image": images.APP, **fields}


def pull_secret(login):
    config = {"auths": {layout.PRIVATE_REGISTRY: {"auth": encoded(login)}}}
    return resource(
        "Secret",
        "login",
        type="kubernetes.io/dockerconfigjson",
        stringData={".dockerconfigjson": json.dumps(config)},
    )


one_pod(
    "command_and_args_replace_the_images",
    app("neither"),
    app("args", args=["mine"]),
    app("command", command=["echo", "own"]),
    app("both", command=["echo", "own"], args=["mine"]),
    shows=("neither.log: entry default", "args.log: entry mine", "command.log: own\n"),
    on=DOCKER,
)
one_pod(
    "variables_and_directory_come_from_the_image",
    sh("echo $FROM_IMAGE $REPLACED $PWD", image=images.APP, env=env(REPLACED="pod")),
    shows="main.log: image pod /home/app",
    on=DOCKER,
)
one_pod(
    "an_absent_image_is_pulled",
    sh("true", image=images.single_use("absent")),
    shows=("event.Pulling.main", f"imageID: {layout.REGISTRY}/single-use/absent@sha256:"),
    on=DOCKER,
)
one_pod(
    "always_pulls_a_present_image",
    sh("true", imagePullPolicy="Always"),
    shows="event.Pulling.main",
    on=DOCKER,
)
one_pod(
    "never_uses_a_present_image",
    sh("true", imagePullPolicy="Never"),
    shows="event.Pulled.main",
    on=DOCKER,
)
one_pod(
    "never_holds_an_absent_image",
    sh("true", image=images.single_use("never"), imagePullPolicy="Never"),
    until=waiting("ErrImageNeverPull"),
    shows="event.ErrImageNeverPull: Warning",
    on=DOCKER,
)
one_pod(
    "an_unknown_image_backs_off",
    sh("true", image=f"{layout.REGISTRY}/unknown:1"),
    until=BACKING_OFF,
    shows=("event.Failed: Warning", "event.BackOff: Normal"),
    on=DOCKER,
    slow=True,
)
one_pod(
    "an_invalid_name_holds_the_container",
    sh("true", image=f"{layout.REGISTRY}/Not:Valid:1"),
    until=waiting("InvalidImageName"),
    shows="event.InspectFailed: Warning",
    on=DOCKER,
)
one_pod(
    "a_pull_secret_opens_a_private_registry",
    sh("echo ran", image=images.single_use("private", layout.PRIVATE_REGISTRY)),
    imagePullSecrets=[{"name": "login"}],
    given=[pull_secret(layout.PRIVATE_LOGIN)],
    shows="main.log: ran",
    on=DOCKER,
    # The node may ask for the Secret before the API server's authorizer knows of the pod.
    racy=("*/event.Failed*", "*/event.BackOff"),
)
one_pod(
    "a_private_image_backs_off_without_a_secret",
    sh("true", image=images.single_use("closed", layout.PRIVATE_REGISTRY)),
    until=BACKING_OFF,
    shows="event.Failed: Warning",
    on=DOCKER,
    slow=True,
)
one_pod(
    "a_missing_pull_secret_draws_a_warning",
    sh("echo ran"),
    imagePullSecrets=[{"name": "absent"}],
    shows=("event.FailedToRetrieveImagePullSecret: Warning", "main.log: ran"),
    on=DOCKER,
)
