PYTHON ?= python3
# pip's arguments for a torch of your choice, as in `make finetune TORCH=torch==2.12.1`.
TORCH :=
BIN := .venv/bin

.PHONY: finetune test test-all lint

finetune: .venv/finetune
	$(BIN)/python recipes/finetune_lm.py $(ARGS)

test: .venv/dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m "not exhaustive" $(ARGS)

test-all: .venv/dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

lint: .venv/dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports --no-cache

# Each target is a stamp that says which extra is installed. A TORCH is looked at every time.
.venv/finetune .venv/dev: pyproject.toml $(if $(TORCH),FORCE)
	$(PYTHON) scripts/install.py $(notdir $@) $(foreach word,$(TORCH),'$(word)')
	touch $@

FORCE:
