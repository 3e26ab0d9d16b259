# Every target makes its own virtual environment first. It needs Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# The tests start vknode hundreds of times, and each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE
# Each tier of tests is a folder. It is only the default, so that a path in ARGS takes its place.
pytest_in = $(BIN)/pytest --override-ini=testpaths=$(1)

# The kind cluster has a kubeconfig of its own, so yours is neither read nor changed.
KIND_CLUSTER ?= vknode
KIND_KUBECONFIG := build/kind.kubeconfig
KIND := --name=$(KIND_CLUSTER) --kubeconfig=$(KIND_KUBECONFIG)
ON_KIND := --kubeconfig=$(KIND_KUBECONFIG) --context=kind-$(KIND_CLUSTER)
# A new cluster has kind's own node image and configuration, unless these two name others.
KIND_IMAGE ?=
KIND_CONFIG ?=
KIND_CREATE := $(if $(KIND_IMAGE),--image='$(KIND_IMAGE)') $(if $(KIND_CONFIG),--config='$(KIND_CONFIG)')
# This machine, as the kind node sees it.
KIND_GATEWAY = "$$(docker network inspect kind --format='{{range .IPAM.Config}}{{println .Gateway}}{{end}}' | grep -m1 -F .)"
need = for program in $(1); do command -v $$program >/dev/null || \
	{ echo "$$program is not on PATH. Install it, or try 'make run', which needs only Python." >&2; exit 1; }; done

.PHONY: run test test-slow test-scale test-containers test-faults test-kubelet test-slurm test-kind bench lint format pins clean kind-up kind-run kind-load kind-deploy kind-down

run: build/run/.installed ## A throwaway cluster with a Ready node. Pass flags as ARGS="...".
	build/run/bin/vknode dev $(ARGS)

test: $(READY) ## Unit tests, and tests against a real control plane.
	$(call pytest_in,tests/quick) -n 4 --dist=loadgroup $(ARGS)

test-slow: $(READY) ## dev, kubectl, Helm, the cluster provider, upgrades and the docs' commands.
	$(call pytest_in,tests/slow) -n 4 --dist=loadgroup $(ARGS)

test-scale: $(READY) ## 500 Nodes under dev, with no other test beside them.
	$(call pytest_in,tests/scale) $(ARGS)

test-containers: $(READY) ## The docker provider, the image and the installed package. It needs root on Linux.
	$(call pytest_in,tests/containers) -n 3 --dist=loadfile $(ARGS)

test-faults: $(READY) ## Random faults under pod churn. SEEDS=1-20 runs more of them.
	$(call pytest_in,tests/faults) -n 2 $(ARGS)

test-kubelet: $(READY) ## The same pods on a real kubelet and on vknode. It needs root on Debian.
	$(call pytest_in,tests/kubelet) $(ARGS)

test-slurm: $(READY) ## The slurm provider on real Slurm, sshd and Apptainer. It needs root on Debian.
	$(call pytest_in,tests/slurm) -n 3 --dist=loadgroup $(ARGS)

test-kind: $(READY) ## The kind targets and the chart, on real kind. It needs root on Debian.
	$(call pytest_in,tests/kind) $(ARGS)

# Without the development tools: structlog would import their `rich`, which users do not have.
bench: ## The figures of docs/performance.md. See ARGS=--help.
	$(PYTHON) -m venv build/bench
	build/bench/bin/pip install --quiet --constraint constraints.txt ".[local]"
	build/bench/bin/python -m tests.benchmarks $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	tools=$$($(BIN)/python -m tests.support.tools actionlint) && "$$tools/actionlint" .github/workflows/*

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

pins: ## Move every pinned version to the newest that pyproject.toml allows.
	$(PYTHON) -m venv --clear build/pins
	build/pins/bin/pip install --quiet --editable ".[local,otel,dev]"
	build/pins/bin/pip freeze --exclude-editable > constraints.txt

kind-up:
	@$(call need,kind docker kubectl)
	@mkdir -p $(dir $(KIND_KUBECONFIG))
	kind get clusters | grep -qxF $(KIND_CLUSTER) || kind create cluster $(KIND) $(KIND_CREATE) --wait=2m
	kind export kubeconfig $(KIND)
	@echo "To use the cluster: export KUBECONFIG=$(abspath $(KIND_KUBECONFIG))"

# The defaults are variables, so that a flag in ARGS replaces them. A second --node-ip would add to
# the first.
kind-run: kind-up build/run/.installed ## The agent on this machine, as a node of a kind cluster.
	VKNODE_NODE_NAME=vknode-host VKNODE_PROVIDER=mock VKNODE_NODE_IP=$(KIND_GATEWAY) \
		build/run/bin/vknode run $(ON_KIND) $(ARGS)

kind-load: kind-up ## The image vknode:dev, on every node of that cluster.
	docker build --tag=vknode:dev .
	kind load docker-image --name=$(KIND_CLUSTER) vknode:dev

# Earlier agents are deleted first. A rollout would count as finished while its old leader still had
# the node, and logs and exec would then fail for a moment after this target had returned.
kind-deploy: kind-load ## The agent inside that cluster, from deploy/kind.
	kubectl $(ON_KIND) --namespace=vknode delete deployment/vknode --cascade=foreground --ignore-not-found
	kubectl $(ON_KIND) apply --kustomize=deploy/kind
	kubectl $(ON_KIND) --namespace=vknode rollout status deployment/vknode --timeout=3m
	kubectl $(ON_KIND) wait node/vknode --for=condition=Ready --timeout=1m

kind-down: ## Delete that cluster.
	@$(call need,kind docker)
	kind delete cluster $(KIND)

clean:
	rm -rf $(VENV) build dist .*_cache .hypothesis

# `make run` and `make kind-run` go without the development tools. They take minutes to install,
# and one of them, looptime, breaks pytest outside this project.
$(READY): EXTRAS = local,otel,dev
build/run/.installed: EXTRAS = local
$(READY) build/run/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vknode needs Python 3.11 or later: try make PYTHON=python3.11")'
	@echo "Installing into $(@D). The first time takes a minute or two."
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	@touch $@
