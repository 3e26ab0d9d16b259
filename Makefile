# Every target makes its own virtual environment first. It needs Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# The tests start vknode hundreds of times, and each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE
OTHER_TIERS := scale or containers or faults or kubelet or slurm

# The kind cluster has a kubeconfig of its own, so yours is neither read nor changed.
KIND_CLUSTER ?= vknode
KIND_KUBECONFIG := build/kind.kubeconfig
KIND := --name=$(KIND_CLUSTER) --kubeconfig=$(KIND_KUBECONFIG)
ON_KIND := --kubeconfig=$(KIND_KUBECONFIG) --context=kind-$(KIND_CLUSTER)
# This machine, as the kind node sees it.
KIND_GATEWAY = "$$(docker network inspect kind --format='{{range .IPAM.Config}}{{println .Gateway}}{{end}}' | grep -m1 -F .)"
need = for program in $(1); do command -v $$program >/dev/null || \
	{ echo "$$program is not on PATH. Install it, or try 'make run', which needs only Python." >&2; exit 1; }; done

.PHONY: run test test-slow test-scale test-containers test-faults test-kubelet test-slurm bench lint format pins clean kind-up kind-run kind-deploy kind-down

run: build/run/.installed ## A throwaway cluster with a Ready node. Pass flags as ARGS="...".
	build/run/bin/vknode dev $(ARGS)

test: $(READY) ## Unit tests, and tests against a real control plane.
	$(BIN)/pytest -n 4 --dist=loadgroup -m 'not slow and not ($(OTHER_TIERS))' $(ARGS)

test-slow: $(READY) ## dev, kubectl, Helm, the cluster provider, upgrades and the docs' commands.
	$(BIN)/pytest -n 4 --dist=loadgroup -m 'slow and not ($(OTHER_TIERS))' $(ARGS)

test-scale: $(READY) ## 500 Nodes under dev, with no other test beside them.
	$(BIN)/pytest tests/dev -m scale $(ARGS)

test-containers: $(READY) ## The docker provider, the image and the installed package. It needs root on Linux.
	$(BIN)/pytest -n 3 --dist=loadfile -m containers $(ARGS)

test-faults: $(READY) ## Random faults under pod churn. SEEDS=1-20 runs more of them.
	$(BIN)/pytest -n 2 -m faults $(ARGS)

test-kubelet: $(READY) ## The same pods on a real kubelet and on vknode. It needs root on Debian.
	$(BIN)/pytest tests/kubelet -m kubelet $(ARGS)

test-slurm: $(READY) ## The slurm provider on real Slurm, sshd and Apptainer. It needs root on Debian.
	$(BIN)/pytest -n 3 tests/slurm -m slurm $(ARGS)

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
	kind get clusters | grep -qxF $(KIND_CLUSTER) || kind create cluster $(KIND) --wait=2m
	kind export kubeconfig $(KIND)
	@echo "To use the cluster: export KUBECONFIG=$(abspath $(KIND_KUBECONFIG))"

kind-run: kind-up $(READY) ## The agent on this machine, as a node of a kind cluster.
	$(BIN)/vknode run $(ON_KIND) --node-name=vknode-host --provider=mock \
		--node-ip=$(KIND_GATEWAY) $(ARGS)

kind-deploy: kind-up ## The agent inside that cluster, from deploy/kind.
	docker build --tag=vknode:dev .
	kind load docker-image --name=$(KIND_CLUSTER) vknode:dev
	kubectl $(ON_KIND) apply --kustomize=deploy/kind
	kubectl $(ON_KIND) --namespace=vknode rollout restart deployment/vknode
	kubectl $(ON_KIND) --namespace=vknode rollout status deployment/vknode --timeout=3m
	kubectl $(ON_KIND) wait node/vknode --for=condition=Ready --timeout=1m

kind-down: ## Delete that cluster.
	@$(call need,kind docker)
	kind delete cluster $(KIND)

clean:
	rm -rf $(VENV) build dist .*_cache .hypothesis

# `make run` goes without the development tools. They take minutes to install, and one of them,
# looptime, breaks pytest outside this project.
$(READY): EXTRAS = local,otel,dev
build/run/.installed: EXTRAS = local
$(READY) build/run/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vknode needs Python 3.11 or later: try make PYTHON=python3.11")'
	@echo "Installing into $(@D). The first time takes a minute or two."
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	@touch $@
