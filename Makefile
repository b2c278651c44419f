PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
ARGS ?=
BIN := $(CURDIR)/.venv/bin
CPP := $(shell find kernels -name '*.cpp' -o -name '*.h')
INSTALL = $(BIN)/pip install --quiet torch==2.13.0 -Cbuild-dir=build/module -Ccmake.define.HM_WERROR=$(if $(CI),ON,OFF)

.PHONY: serve test lint format test-kernels

serve: .venv/installed
	$(BIN)/hetero-moe serve --model $(MODEL) $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(CPP)

# The C++ tests, without Python. SANITIZE is what -fsanitize= takes.
test-kernels: export PATH := $(BIN):$(PATH)
test-kernels: TESTS = build/tests-$(shell echo $(or $(SANITIZE),plain) | tr , -)
test-kernels: .venv/installed-dev
	cmake -S kernels -B $(TESTS) -G Ninja -DHM_WERROR=ON -DHM_SANITIZE=$(SANITIZE)
	cmake --build $(TESTS)
	ctest --test-dir $(TESTS) --output-on-failure

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=23.1'

.venv/installed: pyproject.toml kernels/CMakeLists.txt $(CPP) | $(BIN)/pip
	@echo "Installing into .venv and building the kernels; the first time takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml kernels/CMakeLists.txt $(CPP) | $(BIN)/pip
	@echo "Installing into .venv with the test tools and building the kernels; the first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	@touch .venv/installed $@
