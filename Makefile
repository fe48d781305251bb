PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# JAX's CUDA plugin is several GB. It is installed only beside a GPU, and not for JAX_PLATFORMS=cpu.
GPU := $(if $(filter cpu,$(JAX_PLATFORMS)),,$(shell nvidia-smi -L 2>/dev/null | grep '^GPU'))
CUDA := $(if $(GPU),$(VENV)/.cuda)

CUDA_VENV ?= .venv-cuda
COMPILE := JAX_PLATFORMS=cpu $(CUDA_VENV)/bin/kauldron-lite check

.PHONY: demo test lint bench gpu-check gpu-compile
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

gpu-check: $(VENV)/.dev $(CUDA)
	$(BIN)/python -m benchmarks.gpu_check

# Needs no GPU. It has an environment of its own, to keep CUDA's plugin out of the other one.
gpu-compile: $(CUDA_VENV)/.compile
	$(COMPILE) --cfg=configs/digits.py --compile=t4
	$(COMPILE) --cfg=benchmarks/gpt2_config.py --cfg.model.fused_attention=False --compile=h100:4
	JAX_PLATFORMS=cpu $(CUDA_VENV)/bin/pytest -q tests/inspect/test_targets.py -k 'h100 or t4'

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

$(CUDA_VENV)/.compile: pyproject.toml
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --editable '.[cuda,export]' hypothesis pytest
	touch $@
