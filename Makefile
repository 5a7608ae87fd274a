PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint format

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[train,envs,judges,ray,vision,diffusion,dev]'
	touch $@

demo: install
	$(BIN)/perstep train --env frozen-lake

.venv/verl/.installed: tests/integrations/verl.txt | install
	$(BIN)/python -m pip install --no-deps --no-compile --upgrade --target .venv/verl --requirement $<
	touch $@

# Apart from the rest, since PEFT would import it in every process.
.venv/bitsandbytes/.installed: | install
	$(BIN)/python -m pip install --no-deps --no-compile --upgrade --target .venv/bitsandbytes bitsandbytes==0.50.2
	touch $@

test: install .venv/verl/.installed .venv/bitsandbytes/.installed
	$(BIN)/pytest -m "not isolated"
	$(BIN)/python tests/loopback.py $(BIN)/pytest -m isolated tests/cluster

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
