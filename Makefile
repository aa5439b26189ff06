# make run ARGS='strategy=fedcm rounds=20'
ARGS ?=
# make test TESTS=tests/compression
TESTS ?=
# make check-images ENGINE=podman BUILD_OPTIONS='--build-arg TORCH_INDEX='
ENGINE ?= docker
BUILD_OPTIONS ?=
LOCK ?= requirements/dev.txt
BIN := .venv/bin
READY := .venv/ready-$(notdir $(LOCK))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null \
	&& echo $$p && break; done)
export ARGS

.PHONY: run test setup lint stop lock check-images

# `flwr run --stream` exits with 0 when the app fails, so success is read from its output.
run: $(READY)
	@config=$$($(BIN)/python scripts/federation_config.py "$$ARGS") \
		&& $(BIN)/flwr run . --stream --run-config "overrides='$$ARGS'" --federation-config "$$config" 2>&1 \
		| while IFS= read -r line || exit $${status:-1}; do \
			printf '%s\n' "$$line"; case "$$line" in "Run directory: "*) status=0;; esac; done

# A third process uses the time that the others wait for the disk and for subprocesses.
test: $(READY)
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(TESTS)

setup: $(READY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

check-images:
	python3 scripts/check_images.py $(ENGINE) $(BUILD_OPTIONS)

stop: $(READY)
	$(BIN)/python scripts/flwr_environment.py stop

$(READY): $(LOCK) pyproject.toml scripts/flwr_environment.py
	@test -n "$(PYTHON)" || { echo "fedcams needs Python 3.11, 3.12 or 3.13: set PYTHON=..."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps --requirement $(LOCK)
	$(BIN)/pip install --quiet --no-deps --editable .
	$(BIN)/python scripts/flwr_environment.py install
	touch $@

# 1.39 is the last flwr whose stock nodes use gRPC. Pins that still fit are kept.
COMPILE = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
lock:
	echo 'flwr==1.39.*' | $(COMPILE) pyproject.toml -c - --all-extras -o requirements/all.txt
	$(COMPILE) pyproject.toml -c requirements/all.txt --extra dev -o requirements/dev.txt
	$(COMPILE) pyproject.toml -c requirements/all.txt --extra hf --extra mlflow --extra tensorboard -o requirements/extras.txt
	$(COMPILE) pyproject.toml -c requirements/all.txt -o requirements/base.txt
