# make run [MODEL=name] [ARGS='flags of draftgate serve']
PYTHON ?= python3
BIN := .venv/bin
export PYTHON MODEL

SUFFIX_PYTHON ?= $(BIN)/python

.PHONY: run smoke setup suffix test test-fast test-vllm test-deploy test-image lint benchmark soak \
	dashboard lock vllm-names

run: setup
	@$(BIN)/python -m scripts.trial $(ARGS)

# After `docker compose up -d`.
smoke:
	docker compose exec -T gateway draftgate smoke \
		--prometheus http://prometheus:9090 --grafana http://grafana:3000 $(ARGS)

setup: .venv/installed

.venv/installed: requirements/cpu.lock pyproject.toml scripts/install.sh
	@bash scripts/install.sh .venv
	@touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

suffix: $(if $(filter $(BIN)/python,$(SUFFIX_PYTHON)),setup)
	@bash scripts/install_suffix.sh '$(SUFFIX_PYTHON)'

# Without a C++ compiler, the one test that needs arctic-inference skips.
test: lint $(if $(shell command -v c++),suffix)
	$(BIN)/pytest $(ARGS)

test-fast: lint
	$(BIN)/pytest tests/fast $(ARGS)

test-vllm: setup
	$(BIN)/python -m tests.engine.releases '$(VERSION)' $(ARGS)

build/tools/installed: scripts/install_tools.sh deploy/compose/router.yml | setup
	@bash scripts/install_tools.sh build/tools
	@touch $@

test-deploy: build/tools/installed
	$(BIN)/pytest tests/deploy $(ARGS)

test-image: setup
	$(BIN)/pytest tests/image $(ARGS)

dashboard: setup
	$(BIN)/python -m scripts.dashboard

vllm-names: setup
	$(BIN)/python -m tests.engine.names

benchmark: setup
	$(BIN)/python -m benchmarks.versus_vllm $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)

lock:
	$(BIN)/uv pip compile pyproject.toml --group cpu --group dev --universal --quiet \
		--python-version 3.11 --generate-hashes --no-annotate \
		--custom-compile-command "make lock" --output-file requirements/cpu.lock
