PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
UV := $(BIN)/uv pip install --system-certs
OURS := $(UV) --python .venv --constraint constraints.txt --editable

# `make test` and `make demo` compile no bytecode ahead, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-extras test-oldest test-vllm gpu docs lint format

install: .venv/.installed

# torch comes by pip, whose configuration may choose a CPU build. uv installs the rest far faster.
.venv/.started: constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-deps --no-compile --constraint $< torch uv
	touch $@

.venv/.trains: .venv/.started pyproject.toml
	$(OURS) '.[train]'
	touch $@

.venv/.tests: .venv/.started pyproject.toml
	$(OURS) '.[test]'
	touch .venv/.trains $@

.venv/.installed: .venv/.started pyproject.toml
	$(OURS) '.[dev]'
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true  # some packages ship files that do not parse
	touch .venv/.trains .venv/.tests $@

demo: .venv/.trains
	$(BIN)/perstep train --env examples/clinic.py:Clinic --model ibm-granite/granite-4.0-350m

# tests/serve/NAME.txt lists another project's packages, which get an environment in .venv/NAME.
THEIRS := $(patsubst tests/serve/%.txt,.venv/%/.installed,$(wildcard tests/serve/*.txt))

$(THEIRS): .venv/%/.installed: tests/serve/%.txt | .venv/.started
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(UV) --python $(@D) --compile-bytecode --requirement $<
	touch $@

# tests/integrations/NAME.txt lists packages that stand in for ours once .venv/NAME is on the path.
OVERLAYS := .venv/verl/.installed .venv/beside-vllm/.installed .venv/oldest-trl/.installed

$(OVERLAYS): .venv/%/.installed: tests/integrations/%.txt | .venv/.started
	$(UV) --python .venv --target $(@D) --no-deps --requirement $<
	touch $@

# Harbor needs Python 3.12 or later, so `make test-slow` uses this only where it has been made.
.venv/harbor/.installed: | .venv/.started
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(UV) --python $(@D) --no-deps harbor==0.26.0
	$(UV) --python $(@D) filelock httpx pathspec platformdirs pydantic python-dotenv pyyaml rich shortuuid tenacity toml
	touch $@

# Apart from the rest, since PEFT would import it in every process.
.venv/bitsandbytes/.installed: | .venv/.started
	$(UV) --python .venv --target $(@D) --no-deps bitsandbytes==0.50.2
	touch $@

# The oldest torch that pyproject.toml admits. On the path, it stands in for the installed one.
.venv/oldest/.installed: | install
	$(BIN)/python -m pip install --no-compile --upgrade --target .venv/oldest torch==2.11.0
	touch $@

test: .venv/.tests
	$(PYTEST) -m "not (slow or real or isolated or vllm)"

test-slow: install $(THEIRS) $(OVERLAYS) .venv/bitsandbytes/.installed
	$(PYTEST) -m "(slow or real) and not (isolated or extras)"
	PYTHONPATH=$(CURDIR)/.venv/beside-vllm $(PYTEST) tests/envs/test_mcp.py tests/models/test_grammar.py
	PYTHONPATH=$(CURDIR)/.venv/oldest-trl $(PYTEST) tests/integrations/test_trl.py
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
