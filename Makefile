PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# JAX's CUDA plugin is several GB. It is installed only beside a GPU, and not for JAX_PLATFORMS=cpu.
GPU := $(if $(filter cpu,$(JAX_PLATFORMS)),,$(shell nvidia-smi -L 2>/dev/null | grep '^GPU'))
CUDA := $(if $(GPU),$(VENV)/.cuda)

CUDA_VENV ?= .venv-cuda
COMPILE := JAX_PLATFORMS=cpu $(CUDA_VENV)/bin/kauldron-lite check

GEMMA_VENV ?= .venv-gemma
GEMMA_PYTHON ?= python3.12
UV := UV_PYTHON_DOWNLOADS=never $(GEMMA_VENV)/uv/bin/uv

.PHONY: gemma-check demo test docs lint bench gpu-check gpu-compile
.NOTPARALLEL:

demo: $(VENV)/.demo $(CUDA)
	$(BIN)/kauldron-lite train --cfg=configs/digits.py

test: $(VENV)/.dev
	JAX_PLATFORMS=cpu $(BIN)/pytest -n auto --maxprocesses 4 -q

# MkDocs formats signatures with the ruff that it finds on the path.
docs: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build

lint: $(VENV)/.dev docs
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
	$(COMPILE) --cfg=benchmarks/gpt2_config.py --compile=h100:4
	JAX_PLATFORMS=cpu $(CUDA_VENV)/bin/pytest -q tests/inspect/test_targets.py -k 'h100 or t4'

# GEMMA_EXAMPLES is the folder `examples` of a clone of Gemma. Only the installs use the network.
gemma-check: $(if $(GEMMA_EXAMPLES),$(GEMMA_VENV)/.installed)
	$(if $(GEMMA_EXAMPLES),,$(error Name Gemma's examples: make gemma-check GEMMA_EXAMPLES=FOLDER))
	$(GEMMA_VENV)/ours/bin/python -m benchmarks.gemma_check $(GEMMA_EXAMPLES) $(GEMMA_VENV)/kauldron/bin/python $(if $(ONLY),--only $(ONLY))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[tensorboard]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev,all]'
	touch $@ $(VENV)/.demo

$(VENV)/.cuda: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[cuda]'
	touch $@

$(CUDA_VENV)/.compile: pyproject.toml
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --editable '.[cuda,export,pretrained]' hypothesis pytest
	touch $@

# Gemma twice, with the same JAX: without Kauldron, and with it. Both need Python 3.12.
# Later versions of sentencepiece need a newer protobuf than Kauldron's dependencies allow.
$(GEMMA_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(GEMMA_VENV)/uv
	$(GEMMA_VENV)/uv/bin/python -m pip install --quiet uv
	$(UV) venv --quiet --clear --python $(GEMMA_PYTHON) $(GEMMA_VENV)/ours
	$(UV) venv --quiet --clear --python $(GEMMA_PYTHON) $(GEMMA_VENV)/kauldron
	echo kauldron > $(GEMMA_VENV)/excluded.txt
	$(UV) pip install --quiet --python $(GEMMA_VENV)/ours --excludes $(GEMMA_VENV)/excluded.txt gemma==4.0.1 chex --editable '.[grain]'
	$(UV) pip freeze --quiet --python $(GEMMA_VENV)/ours | grep -E '^(jax|jaxlib|flax|optax)==' > $(GEMMA_VENV)/same.txt
	$(UV) pip install --quiet --python $(GEMMA_VENV)/kauldron --constraints $(GEMMA_VENV)/same.txt gemma==4.0.1 chex kauldron==1.4.4 sentencepiece==0.2.1
	touch $@
