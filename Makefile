PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test crash-test

setup: .venv/.product

demo: .venv/.product
	$(BIN)/python -m tools.demo

test: .venv/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2

crash-test: .venv/.tests
	CRASH_ROUNDS=50 $(BIN)/pytest -s tests/test_crashes.py -k random_moments

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: requirements.txt | $(BIN)/python
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/.tests: requirements.txt tests/requirements.txt | $(BIN)/python
	$(BIN)/pip install -q -r tests/requirements.txt
	touch $@
