# `make help` lists the targets; docs/install.md explains the variables.

ifeq ($(OS),Windows_NT)
$(error Corral does not run on Windows itself. Run `wsl --install`, and clone it inside WSL2)
endif

PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c 'import tomllib' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
INSTALL = $(PYTHON) -m scripts.install
ON_LAVAPIPE = $(PYTHON) -m scripts.lavapipe
SLOW_TESTS = $(BIN)/pytest -m slow $(ARGS)
MINUTES ?= 20
export CLIENTS_VENV ?= .venv-clients
export SCHEMATHESIS_VENV ?= .venv-schemathesis
export DEPLOY_VENV ?= .venv-deploy
export RAY_VENV ?= .venv-ray
export CONVERT_VENV ?= .venv-convert
VULKAN_VENV ?= .venv-vulkan

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help python install install-dev wheel serve lint format test bench bench-step soak lock
.PHONY: test-vision test-fuzz test-templates search-turns test-page test-clients test-eval
.PHONY: test-deploy test-image test-image-vulkan test-ray test-cards test-vulkan
.PHONY: bundle test-bundle test-selftest test-models test-convert
.PHONY: test-agents test-batches search-reuse
.PHONY: bump

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-16s %s\n", $$1, $$2}' Makefile

python:
	@$(or $(PYTHON),false) -c 'import tomllib' 2>/dev/null || { \
		echo "error: Python 3.11 or later was not found. Install it, or name it with PYTHON=." >&2; \
		exit 1; }

install: python ## Install .venv/bin/corral (BACKEND=auto|cpu|cuda|rocm|vulkan, or WHEEL=path or URL)
	@$(INSTALL)

install-dev: python ## Install the test and lint tools too
	@$(INSTALL) dev

wheel: python ## Build llama.cpp into dist/, for other machines (BACKEND=cpu|cuda|rocm|vulkan)
	@$(PYTHON) -m scripts.wheel

serve: install ## Run the server (ARGS="SOURCE --port 8080")
	@exec $(BIN)/corral serve $(ARGS)

lint: install-dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install-dev ## Fix what ruff can
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

test: lint ## Lint, then run the tests (ARGS go to pytest)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-templates: install-dev ## Run only the tests on llama.cpp's chat templates
	$(BIN)/pytest tests/chat/templates tests/chat/turns $(ARGS)

search-turns: install-dev ## Judge the grammar and the parser on fresh turns (MINUTES=20)
	$(BIN)/python -m tests.chat.turns --minutes $(MINUTES) $(ARGS)

test-cards: install-dev ## Plan real shapes on six cards, against llama.cpp's own fit
	$(SLOW_TESTS) tests/cards

test-vision: install-dev ## Ask a trained vision model about drawn images
	$(SLOW_TESTS) tests/e2e/test_reference.py

test-models: install-dev $(CONVERT_VENV) ## Run a trained tool caller and reasoner, against llama-server
	peer="$(or $(PEER),$$($(INSTALL) --path peer))" && PEER="$$peer" $(SLOW_TESTS) tests/models

test-convert: install-dev $(CONVERT_VENV) ## Convert trained models with llama.cpp's own converter
	$(SLOW_TESTS) tests/hub/test_real_converter.py

test-batches: install-dev ## Run batches through more faults than `make test` does
	$(SLOW_TESTS) tests/api/batches

test-page: install-dev ## Drive the web page in Chromium, which must be on PATH
	$(SLOW_TESTS) tests/api/web/browser

test-clients: install-dev $(CLIENTS_VENV) $(CONVERT_VENV) tests/clients/node/node_modules ## Run real client libraries and Ollama (needs micromamba)
	ollama="$(or $(OLLAMA_BINARY),$$($(PYTHON) -m scripts.ollama))" && OLLAMA_BINARY="$$ollama" \
		$(SLOW_TESTS) tests/clients/test_clients.py tests/clients/test_schemas.py \
		tests/clients/test_llm_comply.py tests/clients/test_openai_agents.py tests/clients/test_batches.py \
		tests/clients/test_llama_index.py tests/clients/test_ollama.py tests/e2e/test_ollama_store.py

test-agents: install-dev tests/agents/node/node_modules ## Run Codex, Claude Code and opencode, cut off from the network (Linux)
	$(SLOW_TESTS) tests/agents

test-eval: install-dev $(CLIENTS_VENV) ## Compare lm-evaluation-harness on Corral and on PyTorch
	$(SLOW_TESTS) tests/clients/test_lm_eval.py

test-fuzz: install-dev $(SCHEMATHESIS_VENV) ## Send Schemathesis's generated requests to every route
	$(SLOW_TESTS) tests/e2e/test_schemathesis.py

test-deploy: install-dev $(DEPLOY_VENV) ## Check docker/ and .github/ with their own tools and a real Prometheus
	$(SLOW_TESTS) tests/deploy/test_validators.py tests/deploy/test_dashboard_schema.py \
		tests/deploy/test_prometheus.py tests/deploy/test_workflow.py

test-image: install-dev ## Build the CPU image with buildah, and run it (needs root)
	$(SLOW_TESTS) --capture=no -k '[cpu]' tests/deploy/test_image.py

test-image-vulkan: install-dev ## The same for the Vulkan image, on a software device
	$(SLOW_TESTS) --capture=no -k '[vulkan]' tests/deploy/test_image.py

test-ray: install-dev $(RAY_VENV) ## Run a Ray cluster of two replicas on loopback
	$(SLOW_TESTS) tests/cluster/test_ray.py

# Without the device every test would skip, and the target would pass.
test-vulkan: python ## Run the GPU tests on a software Vulkan device (needs micromamba)
	@BACKEND=vulkan $(ON_LAVAPIPE) $(INSTALL) --venv $(VULKAN_VENV) dev
	@$(ON_LAVAPIPE) $(VULKAN_VENV)/bin/corral devices | grep Vulkan0 || { \
		echo "error: llama.cpp found no Vulkan device. VK_LOADER_DEBUG=error shows why." >&2; \
		exit 1; }
	$(ON_LAVAPIPE) $(VULKAN_VENV)/bin/pytest -m gpu $(ARGS)

.venv-deploy: tests/deploy/requirements.txt | python
	$(PYTHON) -m venv $@
	$@/bin/pip install -q -r $< && touch $@ || { rm -r $@; exit 1; }

# An extra is large, so it lives apart. It sees .venv's packages, which saves compiling llama.cpp again.
.venv-ray .venv-convert: .venv-%: | install-dev
	$(BIN)/python -m venv $@
	$(BIN)/python -c 'import site; print(*site.getsitepackages())' \
		> "$$($@/bin/python -c 'import site; print(*site.getsitepackages())')/shared.pth"
	$@/bin/pip install -q --constraint requirements.lock --editable '.[$*]' || { rm -r $@; exit 1; }

.venv-schemathesis: | python
	$(PYTHON) -m venv $@
	$@/bin/pip install -q schemathesis==4.32.5 || { rm -r $@; exit 1; }

# The clients bring PyTorch, so they live apart. A failed install is backdated, to be tried again.
.venv-clients: tests/clients/requirements.txt | python
	$(PYTHON) -m venv $@
	$@/bin/pip install -q -r $< && touch $@ || { touch -t 200001010000 $@; exit 1; }

tests/clients/node/node_modules: tests/clients/node/package-lock.json
	@command -v npm >/dev/null || { echo "error: npm was not found. Install Node.js." >&2; exit 1; }
	npm ci --prefix $(@D)

# An install script would run an agent while it can still reach the network.
tests/agents/node/node_modules: tests/agents/node/package-lock.json
	@command -v npm >/dev/null || { echo "error: npm was not found. Install Node.js." >&2; exit 1; }
	npm ci --ignore-scripts --prefix $(@D)

# Converting the Granites takes the `convert` extra. If that fails, their workloads are skipped.
bench: GRANITES := ibm-granite/granite-4.0-350m ibm-granite/granite-3.1-1b-a400m-instruct
bench: install ## Race llama-server, in 30 to 45 minutes (PEER=an existing binary)
	-@for model in $(GRANITES); do $(BIN)/corral list | grep -q "^$$model:Q8_0 .* ready" || \
		{ $(MAKE) $(CONVERT_VENV) && $(CONVERT_VENV)/bin/python -m app.cli pull $$model; }; done
	@peer="$(or $(PEER),$$($(INSTALL) --path peer))" && \
		$(BIN)/corral bench --peer "$$peer" --output build/bench $(ARGS)

bundle: python ## Write build/bundle for a host with no network (HOST_PYTHON=3.12 HOST_PACKAGES=)
	@$(PYTHON) -m scripts.bundle.pack --python "$(or $(HOST_PYTHON),3.12)" \
		--host-packages "$(HOST_PACKAGES)"

test-bundle: install-dev ## Run a bundle's every step on the CPU, with no network (HOST_PYTHON=3.12)
	HOST_PYTHON="$(HOST_PYTHON)" $(SLOW_TESTS) tests/scripts/test_bundle.py

test-selftest: install-dev ## Give `corral selftest` more faults to find than `make test` does
	$(SLOW_TESTS) tests/selftest

search-reuse: install-dev ## Compare the engine's logits with an uncached pass, on fresh seeds (MINUTES=20)
	$(BIN)/python -m tests.reuse --minutes $(MINUTES) $(ARGS)

bench-step: install-dev ## Measure what Python costs for each step of 32 streams
	$(BIN)/python -m tests.step_cost

soak: install-dev ## Send mixed traffic with faults, and check for leaks (MINUTES=20)
	$(BIN)/python -m tests.soak --minutes $(MINUTES) $(ARGS)

bump: install-dev ## Pin another llama-cpp-python, and say what differs in it (VERSION=)
	@$(BIN)/python -m scripts.bump "$(VERSION)"

lock: python ## Update requirements.lock from pyproject.toml (ARGS=--upgrade)
	@test -x build/uv/bin/uv || { $(PYTHON) -m venv build/uv && build/uv/bin/pip install -q uv; }
	build/uv/bin/uv pip compile pyproject.toml --group dev --universal --python-version 3.11 \
		--no-annotate --custom-compile-command "make lock" --quiet -o requirements.lock $(ARGS)
