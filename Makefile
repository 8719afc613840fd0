PYTHON ?= python3
BIN := .venv/bin

.PHONY: finetune test lint

finetune: .venv/recipes
	$(BIN)/python recipes/finetune_lm.py $(ARGS)

test: .venv/dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Each target is a stamp that says which extra is installed.
.venv/recipes .venv/dev: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[$(notdir $@)]" torch==2.13.0
	touch $@
