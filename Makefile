PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CORE := CMakeLists.txt $(shell find csrc -type f)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint format

demo: .venv/.installed ## Train the built-in scene
	$(BIN)/lightsplat train trainer.max_steps=1500 out_dir=runs/demo overwrite=true

test: lint ## Linters, the type checker and the tests
	$(BIN)/pytest

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(shell find csrc tests -name '*.h' -o -name '*.cpp')
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: .venv/.installed
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(shell find csrc tests -name '*.h' -o -name '*.cpp')

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Python edits take effect at once; a change to the C++ needs this again.
.venv/.installed: pyproject.toml constraints.txt $(CORE) | $(BIN)/python
	$(PIP) --editable '.[dev]' --config-settings=cmake.define.LIGHTSPLAT_WERROR=$(if $(CI),ON,OFF)
	touch $@
