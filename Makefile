PYTHON ?= python3
# Empty, as in `make CONSTRAINTS=`, it takes the newest versions that this machine has.
CONSTRAINTS ?= constraints.txt
JSON ?= gpu-check.json
BIN := .venv/bin
IS_RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
INSTALL := $(BIN)/python -m pip install -q $(addprefix -c ,$(CONSTRAINTS))
INSTALL_FAILED := { echo "error: pip failed, as it says above. If this machine lacks a version, add CONSTRAINTS="; exit 1; }

.PHONY: setup test-setup environment demo test crash-test gpu-check

setup: environment
	@$(MAKE) -s .venv/.product

test-setup: environment
	@$(MAKE) -s .venv/.tests

demo: setup
	$(BIN)/python -m tools.demo

test: test-setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal

crash-test: test-setup
	CRASH_ROUNDS=50 $(BIN)/pytest -s tests/support/test_crashes.py -k random_moments

# After `make setup` it uses .venv. Otherwise it takes the Python at hand, installs nothing and needs no network.
IS_SET_UP := $(wildcard .venv/.product .venv/.tests)
gpu-check: $(if $(IS_SET_UP),test-setup)
	$(if $(IS_SET_UP),$(BIN)/python,$(PYTHON)) tests/gpu_check.py $(JSON) $(BATCH_SIZE)

# Checked each time, so that whatever a failed try left is mended. Without ensurepip, $(PYTHON)'s own pip serves.
environment:
	@$(BIN)/python $(IS_RECENT) || $(PYTHON) $(IS_RECENT) || \
		{ echo "error: $(PYTHON) is not Python 3.11 or later: name one that is, as in make PYTHON=python3.12"; exit 1; }
	@$(BIN)/python $(IS_RECENT) || [ ! -e .venv ] || { echo "Moving an unusable .venv aside"; mv .venv .venv-$$$$; }
	@[ -e .venv ] || $(PYTHON) -m venv --without-pip .venv
	@{ $(BIN)/python -c 'import pip' || $(BIN)/python -m ensurepip --default-pip || \
		$(PYTHON) -m pip --python $(BIN)/python install pip; } >/dev/null 2>&1 || \
		{ echo "error: $(PYTHON) cannot install pip: on Debian or Ubuntu, apt install python3-venv and try again"; exit 1; }

.venv/.product: requirements.txt $(CONSTRAINTS)
	@echo "Installing into .venv"
	$(INSTALL) -r requirements.txt || $(INSTALL_FAILED)
	touch $@

# Only the modules that the tests import are compiled, when they first do.
.venv/.tests: requirements.txt tests/requirements.txt $(CONSTRAINTS)
	@echo "Installing into .venv"
	$(INSTALL) --no-compile -r tests/requirements.txt || $(INSTALL_FAILED)
	touch $@
