PYTHON ?= python3
BIN := .venv/bin
# NCCL looks for kernels that it may lack, and the sanitizer would count each miss.
SANITIZE := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --kernel-name kns=trainops \
	$(foreach k,statistics merge exponentials sum gather pool unpool forward backward sum_parts,--kernel-name kne=_$(k)_kernel) \
	--launch-timeout 0 --report-api-errors no --error-exitcode 1

# Tests wait for their ranks and subprocesses, so a third worker keeps two cores busy.
PYTEST := -n 3 --dist loadfile --no-loadscope-reorder --durations 20
# The tests start many processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest pytest quick lint test-gpu sanitize test-engines docs benchmark

demo: .venv/demo-installed
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 samples/digits.py

test: .venv/dev-installed
	$(MAKE) -j 2 lint pytest

pytest: .venv/dev-installed
	PYTHONPATH=$(CURDIR)/tests/startup $(BIN)/pytest $(PYTEST)

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest $(PYTEST)

quick: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/pytest -q -rfE -n 2 --dist loadfile -m "not slow and not gpu"

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

test-gpu: .venv/dev-installed
	$(BIN)/pytest -m gpu

sanitize: .venv/dev-installed
	$(SANITIZE) --tool memcheck $(BIN)/python -m pytest -m "sanitize or memcheck"
	$(SANITIZE) --tool racecheck $(BIN)/python -m pytest -m sanitize

test-engines: .venv/dev-installed
	$(BIN)/pytest -m engine

docs: .venv/dev-installed
	$(BIN)/python -m scripts.api_reference
	$(BIN)/python -m benchmarks --page-only

benchmark: .venv/dev-installed
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[nvcc,samples,tensorrt-rtx]"
	touch $@

# pip would byte-compile on one core. Some packages hold files for other Pythons, which fail.
.venv/dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile -e ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests|transformers/models)/' .venv/lib || true
	touch $@ .venv/demo-installed

# Each lower bound of the product's dependencies and extras becomes its exact version.
.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	sed -n '/^dependencies = /,/^test = /p' pyproject.toml | grep -oE '[a-z-]+>=[0-9.]+' \
		| sed 's/>=/==/' > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install -c .venv-lowest/constraints.txt -e ".[test]"
	touch $@
