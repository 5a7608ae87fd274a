PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-slow test-extras test-oldest test-vllm gpu docs lint format

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[train,envs,judges,ray,vision,diffusion,dev]'
	touch $@

.venv/.trains: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[train]'
	touch $@

demo: .venv/.trains
	$(BIN)/perstep train --env examples/clinic.py:Clinic --model ibm-granite/granite-4.0-350m

.venv/verl/.installed: tests/integrations/verl.txt | install
	$(BIN)/python -m pip install --no-deps --no-compile --upgrade --target .venv/verl --requirement $<
	touch $@

# Apart from the rest, since PEFT would import it in every process.
.venv/bitsandbytes/.installed: | install
	$(BIN)/python -m pip install --no-deps --no-compile --upgrade --target .venv/bitsandbytes bitsandbytes==0.50.2
	touch $@

# The oldest torch that pyproject.toml admits. On the path, it stands in for the installed one.
.venv/oldest/.installed: | install
	$(BIN)/python -m pip install --no-compile --upgrade --target .venv/oldest torch==2.11.0
	touch $@

test: install .venv/bitsandbytes/.installed
	$(PYTEST) -m "not (slow or real or isolated or vllm)"

test-slow: install .venv/verl/.installed .venv/bitsandbytes/.installed
	$(PYTEST) -m "(slow or real) and not (isolated or extras)"
	$(BIN)/python tests/loopback.py $(BIN)/pytest -m isolated tests/cluster

test-extras: install
	$(PYTEST) -m extras tests/test_install.py

# A CPU build, in an environment of its own, since its pins and ours conflict.
VLLM ?= .venv/vllm

$(VLLM)/.installed: tests/install_vllm.py
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python $<
	touch $@

test-vllm: install $(VLLM)/.installed
	PERSTEP_TEST_VLLM=$(abspath $(VLLM)) OMP_NUM_THREADS=1 $(BIN)/pytest -m vllm tests/test_real_vllm.py

test-oldest: install .venv/oldest/.installed .venv/bitsandbytes/.installed
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTEST) -m "not (slow or real)" tests/engine tests/trainer
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/python tests/loopback.py $(BIN)/pytest tests/cluster/test_team.py

# It installs nothing, since a GPU image has its own torch: make gpu GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python
gpu:
	PYTHONPATH=src HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest -m gpu tests/engine/test_gpu.py; status=$$?; \
	PYTHONPATH=src HF_HUB_OFFLINE=1 $(GPU_PYTHON) benchmarks/gpu_engine.py && exit $$status

docs: install
	$(BIN)/python docs/generate.py
	$(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
