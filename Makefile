# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml setup.py $(shell find csrc -type f)
TORCH_TESTS := tests/drop_in tests/test_compat.py tests/test_backends.py tests/test_operators.py

.PHONY: compare bench bench-kernels docs lint release
.PHONY: test test-oldest-torch test-newest-torch scan-triton test-oldest-triton

compare: .venv/bench.done
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench: .venv/bench.done
	$(BIN)/python -m benchmarks.layers $(ARGS)

bench-kernels: .venv/test.done
	$(BIN)/python -m pytest benchmarks/test_kernels.py $(ARGS)

# The manual as a site, with a reference and the examples' pictures: open build/site/index.html.
docs: .venv/docs.done
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env -c docs/site . build/site

# The sdist and the wheel in dist/, each tried in a new environment.
release:
	PYTHON=$(PYTHON) .ci/release

# Workers share the cores, so idle OpenMP threads must sleep rather than spin.
test: .venv/test.done
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

# The drop-in tests on the CPU back ends, under the oldest and the newest torch that are supported.
test-oldest-torch: test-torch-2.11.0
test-newest-torch: test-torch-2.14.1
test-torch-%: .venv/test.done .venv/torch-%/installed
	PYTHONPATH=$(CURDIR)/.venv/torch-$* $(MAKE) test ARGS="$(TORCH_TESTS) -k 'not triton and not cuda'"

.PRECIOUS: .venv/torch-%/installed
.venv/torch-%/installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D) torch==$*
	touch $@

# Compiles the Triton kernels for absent GPUs, and searches their machine code for races.
scan-triton: .venv/test.done
	$(BIN)/python -m tests.triton_backend.scan $(ARGS)

# The oldest torch that is supported brings this Triton.
test-oldest-triton: .venv/test.done
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/triton-3.6 triton==3.6.0
	PYTHONPATH=$(CURDIR)/.venv/triton-3.6 $(MAKE) test ARGS=tests/triton_backend/test_compile.py
	PYTHONPATH=$(CURDIR)/.venv/triton-3.6 $(MAKE) scan-triton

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
