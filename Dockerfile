# Any image with Python 3.11 or later as python3, its venv module, and apt-get or both ssh and bwrap.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
# Dependencies come first, so that a change of code reuses their layer.
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /opt/vknode \
    && python3 -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
      print(*project["dependencies"], *project["optional-dependencies"]["otel"], sep="\n")' > requirements.txt \
    && /opt/vknode/bin/pip install --constraint constraints.txt --requirement requirements.txt
COPY README.md LICENSE ./
COPY vknode vknode
RUN /opt/vknode/bin/pip install --no-deps . && cp constraints.txt /opt/vknode/

FROM ${BASE_IMAGE}
# Python cannot cache bytecode on a read-only root. pip compiles what it installs, but slim images
# ship the standard library without any.
RUN python3 -m compileall -q -x '/(tests?|site-packages)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
# ssh is for the slurm provider, and the others for the sandbox and the pod network of process.
# A base without apt-get may do without the pod network.
RUN command -v ssh && command -v bwrap && { command -v pasta || ! command -v apt-get; } \
    || { apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap iproute2 openssh-client passt \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*.bin; }
# ssh refuses to run as a user that has no name.
RUN echo 'vknode:x:65532:65532::/tmp:/bin/sh' >> /etc/passwd
COPY --from=build /opt/vknode /opt/vknode
ENV PATH=/opt/vknode/bin:$PATH XDG_STATE_HOME=/tmp
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["vknode"]
