PYTHON ?= python3
JSON ?= gpu-check.json
BIN := .venv/bin

.PHONY: setup demo test crash-test gpu-check

setup: .venv/.product

demo: .venv/.product
	$(BIN)/python -m tools.demo

test: .venv/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal

crash-test: .venv/.tests
	CRASH_ROUNDS=50 $(BIN)/pytest -s tests/support/test_crashes.py -k random_moments

# With the Python at hand: it installs nothing and needs no network.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(JSON)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: requirements.txt | $(BIN)/python
	$(BIN)/pip install -q -r requirements.txt
	touch $@

# Only the modules that the tests import are compiled, when they first do.
.venv/.tests: requirements.txt tests/requirements.txt | $(BIN)/python
	$(BIN)/pip install -q --no-compile -r tests/requirements.txt
	touch $@
