PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint bench stress docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,bench]'
	$(BIN)/pip install --quiet --no-deps --editable examples/steering
	touch $@

demo: install
	$(BIN)/patchlens study cot --model HuggingFaceTB/SmolLM2-135M

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Choose parts with ONLY, as in `make bench ONLY="yardsticks store"`.
bench: install
	$(BIN)/python benchmarks/run.py $(ONLY)

stress: install
	$(BIN)/python benchmarks/stress.py

docs: install
	$(BIN)/python -m patchlens.host.reference > docs/reference.md
