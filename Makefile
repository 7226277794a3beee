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

# Once `make test` has filled .venv, this needs no network.
gpu-check: .venv/.tests
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('error: torch sees no CUDA GPU')"
	HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -q -m gpu tests/engine/test_gpu_path.py
	HF_HUB_OFFLINE=1 $(BIN)/python bench.py --model random --workloads gpu --peers generate

# A torch that is already there stays, since flash-attn is built for one version.
.venv/.runs: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip show -qq torch || $(BIN)/python -m pip install -q $(TORCH)
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.tests: .venv/.runs requirements-dev.txt
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	touch $@
