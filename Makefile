PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN = .venv/bin
WORKERS ?= -n 2 --dist loadgroup
PYTEST = $(BIN)/python -m pytest -q $(WORKERS)

# Stops make, with the advice $(2), unless $(1) is a Python that is new enough.
need_python = $(if $(shell $(1) -c "import sys; print(sys.version_info >= (3, 11) or '')" 2>/dev/null),,\
    $(error $(1) is not Python 3.11 or later. $(2)))

.PHONY: toy test test-slow test-oldest lint gpu-check

toy: .venv/.runs
	$(BIN)/python train.py

test: .venv/.tests
	$(PYTEST) -m "not slow"

# Real models, which are downloaded, many processes and whole runs.
test-slow: .venv/.tests
	$(PYTEST) -m slow

# The tests that lean most on torch and transformers, on the oldest of each that requirements.txt allows. That venv
# takes 7 GB on Linux, so it is temporary unless OLDEST names a folder for it. OLDEST_TESTS= runs all the fast tests.
OLDEST_TESTS ?= tests/tasks/episodes/test_tools.py tests/run/test_optimizers.py tests/run/test_ranks.py \
    $(patsubst %,tests/engine/test_%.py,counts experts families hub library_model pretrained)
test-oldest:
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; trap 'exit 1' INT TERM; venv=$(or $(OLDEST),$$scratch); \
	test -x $$venv/bin/python || $(PYTHON) -m venv $$venv; \
	$$venv/bin/python -m pip install -q --no-cache-dir --no-compile -r requirements-dev.txt \
	    $$(sed -nE 's/^(torch|transformers)>=/\1==/p' requirements.txt); \
	$$venv/bin/python -m pytest -q $(WORKERS) -m "not slow" $(OLDEST_TESTS)

lint: .venv/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy .
	$(BIN)/lint-imports --no-cache

# It installs nothing. It takes the first Python whose torch sees a GPU or, failing that, the first that has torch.
gpu-check:
	@for test in "assert torch.cuda.is_available()" pass; do for python in $(BIN)/python $(PYTHON) python; do \
	    if $$python -c "import torch; $$test" 2>/dev/null; then \
	        HF_HUB_OFFLINE=1 exec $$python -m plain_grpo.commands.gpu_check $(FLAGS); \
	    fi; \
	done; done; echo "error: found no Python that has torch. Name one: make gpu-check PYTHON=..." >&2; exit 1

.venv:
	$(call need_python,$(PYTHON),Name one that is: make $(MAKECMDGOALS) PYTHON=python3.11)
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

# A torch that is already there stays, since flash-attn is built for one version.
.venv/.runs: requirements.txt pyproject.toml | .venv
	$(call need_python,$(BIN)/python,Delete .venv and try again)
	$(BIN)/python -m pip show -qq torch || $(BIN)/python -m pip install -q $(TORCH)
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.tests: .venv/.runs requirements-dev.txt
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	touch $@
