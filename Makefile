# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml setup.py $(shell find csrc -type f)

.PHONY: compare bench bench-kernels test test-oldest-triton lint

compare: .venv/bench.done
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench: .venv/bench.done
	$(BIN)/python -m benchmarks.layers $(ARGS)

bench-kernels: .venv/test.done
	$(BIN)/python -m pytest benchmarks/test_kernels.py $(ARGS)

# Workers share the cores, so idle OpenMP threads must sleep rather than spin.
test: .venv/test.done
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

# The oldest torch that is supported brings this Triton.
test-oldest-triton: .venv/test.done
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/triton-3.6 triton==3.6.0
	PYTHONPATH=$(CURDIR)/.venv/triton-3.6 $(MAKE) test ARGS=tests/triton_backend/test_compile.py

lint: .venv/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(shell find csrc -type f)
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.done: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
