PYTHON ?= python3
BIN := .venv/bin
# The lock file pins every version, and each target installs only the extras that it needs.
INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock --editable

.PHONY: demo test test-gpu lint benchmark lock

demo: .venv/installed
	printf '%s\n' 'The house is wonderful.' 'Attention is all you need.' 'We meet at the station at six.' \
		| $(BIN)/regard translate google-t5/t5-small --from en --to de

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-gpu: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-benchmarks
	$(BIN)/python -m benchmarks $(DATA)

lock: $(BIN)/python
	$(BIN)/python -m venv --clear build/lock
	build/lock/bin/pip install --quiet '.[all]'
	{ echo '# Written by `make lock`.'; build/lock/bin/pip freeze --exclude regard; } > requirements.lock

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-%: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@
