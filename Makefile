PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN = .venv/bin
PYTEST = $(BIN)/python -m pytest -q -n 2 --dist loadgroup

.PHONY: toy test test-slow lint gpu-check

toy: .venv/.runs
	$(BIN)/python train.py

test: .venv/.tests
	$(PYTEST) -m "not slow"

# Real models, which are downloaded, many processes and whole runs.
test-slow: .venv/.tests
	$(PYTEST) -m slow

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

# A torch that is already there stays, since flash-attn is built for one version.
.venv/.runs: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip show -qq torch || $(BIN)/python -m pip install -q $(TORCH)
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.tests: .venv/.runs requirements-dev.txt
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	touch $@
