# ONNX Runtime has no build for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
# `make demo RUNTIME=gpu` installs ONNX Runtime for CUDA instead.
RUNTIME ?= cpu
BIN := .venv/bin
# Tiny models gain more from a second process than from a second thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow lint install

demo: install
	$(BIN)/potstill demo

test: install
	$(PYTEST) -m "not slow"

# The slow tests kill processes, start clusters, or build and compile whole models.
test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --config-file benchmarks/mypy.ini
	$(BIN)/lint-imports

install: .venv/.installed-$(RUNTIME)

.venv/.installed-$(RUNTIME): pyproject.toml
	$(PYTHON) -m venv .venv
	rm -f .venv/.installed-*
	$(BIN)/pip uninstall -qq --yes onnxruntime onnxruntime-gpu
	$(BIN)/pip install --quiet --editable ".[train,$(RUNTIME),serve,dev]"
	touch $@
