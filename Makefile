PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# JAX's CUDA plugin is several GB. It is installed only beside a GPU, and not for JAX_PLATFORMS=cpu.
GPU := $(if $(filter cpu,$(JAX_PLATFORMS)),,$(shell nvidia-smi -L 2>/dev/null | grep '^GPU'))
CUDA := $(if $(GPU),$(VENV)/.cuda)

.PHONY: demo test lint bench
.NOTPARALLEL:

demo: $(VENV)/.demo $(CUDA)
	$(BIN)/kauldron-lite train --cfg=configs/digits.py

test: $(VENV)/.dev
	JAX_PLATFORMS=cpu $(BIN)/pytest -n auto --maxprocesses 4 -q

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev $(CUDA)
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[tensorboard]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev,all]'
	touch $@ $(VENV)/.demo

$(VENV)/.cuda: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[cuda]'
	touch $@
