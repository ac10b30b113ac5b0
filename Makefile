# make run [MODEL=name] [ARGS='flags of draftgate serve']
PYTHON ?= python3
BIN := .venv/bin
export PYTHON MODEL

SUFFIX_PYTHON ?= $(BIN)/python
# Three workers suit two cores, because a test often waits for its engine. WORKERS=0 runs in series.
WORKERS ?= 3
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder

.PHONY: run smoke setup suffix test test-fast test-slow test-vllm test-deploy test-image test-compose \
	test-h100 test-shipped lint benchmark soak dashboard lock vllm-names gpu-test gpu-test-compose train-compose

run: setup
	@$(BIN)/python -m scripts.trial $(ARGS)

# Checks the stack that `docker compose up -d` started.
smoke:
	docker compose exec -T gateway draftgate smoke \
		--prometheus http://prometheus:9090 --grafana http://grafana:3000 $(ARGS)

# This uses the vLLM of $(PYTHON), or that of .venv if there is no other. Draftgate's dependencies
# go into a separate environment that reads the user's packages, and so cannot change them.
# The user's pip is used if there is one, because a new pip brings a setuptools that hides theirs.
BESIDE := build/beside-vllm
gpu-test:
	@if $(PYTHON) -c 'import importlib.util as u; exit(not u.find_spec("vllm").origin)' 2>/dev/null; then \
		echo "Installing Draftgate in $(BESIDE), beside the vLLM of $(PYTHON)." >&2; \
		$(PYTHON) -m venv --clear $$($(PYTHON) -m pip -V >/dev/null 2>&1 && echo --without-pip) $(BESIDE) && \
		$(PYTHON) -c 'import sys; [print(f"import site; site.addsitedir({p!r})") for p in sys.path if p.endswith("-packages")]' \
			>"$$(echo $(BESIDE)/lib/python*/site-packages)/vllm.pth" && \
		$(BESIDE)/bin/python -m pip install --quiet --disable-pip-version-check . && \
		exec $(BESIDE)/bin/draftgate gpu-test $(ARGS); \
	elif command -v vllm >/dev/null; then \
		echo "There is a vllm command, but $(PYTHON) cannot import vLLM. Name its Python, as in \`make gpu-test PYTHON=/opt/venv/bin/python\`." >&2; \
		exit 2; \
	else \
		echo "$(PYTHON) has no vLLM, so this uses the CPU build in .venv." >&2; \
		$(MAKE) --no-print-directory setup && exec $(BIN)/draftgate gpu-test $(ARGS); \
	fi

# The container runs as another user than the host's, so the folder is writable by all.
gpu-test-compose:
	install -d -m 777 build/gpu-test
	docker compose run --rm --volume "$(CURDIR)/build/gpu-test:/etc/draftgate/build/gpu-test" \
		--entrypoint draftgate gateway gpu-test --out /etc/draftgate/build/gpu-test/gpu-test.json $(ARGS)

# Trains with the gateway's deployment and volumes. Stop the gateway first if it holds the only GPU.
train-compose:
	docker compose run --rm --entrypoint sh gateway deploy/image/train.sh $(ARGS)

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

# Without a C++ compiler, the tests that need arctic-inference skip.
SUFFIX := $(if $(shell command -v c++),suffix)

# tests/suites.py divides tests/engine between `test` and `test-slow`.
test: lint $(SUFFIX)
	$(PYTEST) -m 'not slow' $(ARGS)

# make test-slow [SUITE=name]
test-slow: setup $(SUFFIX)
	$(PYTEST) -m 'slow$(if $(SUITE),(suite="$(SUITE)"))' tests/engine $(ARGS)

test-fast: lint
	$(PYTEST) tests/fast $(ARGS)

test-vllm: setup
	$(BIN)/python -m tests.engine.releases '$(VERSION)' $(ARGS)

build/tools/installed: scripts/install_tools.sh deploy/compose/router.yml
	@bash scripts/install_tools.sh build/tools
	@touch $@

test-deploy: setup build/tools/installed
	$(PYTEST) tests/deploy $(ARGS)

test-image: setup
	$(BIN)/pytest tests/image $(ARGS)

build/stand-in.tar:
	@command -v mmdebstrap >/dev/null || { echo 'Install mmdebstrap, which makes the stand-in images.' >&2; exit 1; }
	mkdir -p build && mmdebstrap --quiet --variant=minbase --format=tar \
		--include=python3,python3-dev,libnuma1,libgomp1,g++,procps,prometheus,nginx-light bookworm $@.part
	mv $@.part $@

# The trainer's wheels are fetched first, because a private Docker engine has no network.
test-compose: setup build/tools/installed build/stand-in.tar
	$(BIN)/python -m tests.image.wheels build/wheels
	bash scripts/with_docker.sh build/docker $(BIN)/pytest tests/compose $(ARGS)

test-h100: setup
	$(BIN)/pytest tests/h100 $(ARGS)

test-shipped: setup
	$(BIN)/pytest tests/shipped $(ARGS)

dashboard: setup
	$(BIN)/python -m scripts.dashboard

vllm-names: setup
	$(BIN)/python -m tests.engine.names

benchmark: setup
	$(BIN)/python -m benchmarks $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)

lock:
	$(BIN)/uv pip compile pyproject.toml --group cpu --group dev --universal --quiet \
		--python-version 3.11 --generate-hashes --no-annotate \
		--custom-compile-command "make lock" --output-file requirements/cpu.lock
