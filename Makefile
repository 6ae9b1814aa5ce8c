PYTHON ?= python3
VENV ?= .venv
NEMO ?= .venv-nemo
BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint bench bench-versions

demo: $(VENV)/.base
	$(BIN)/dali-pipelines demo

test: $(VENV)/.dev
	$(BIN)/pytest -q --numprocesses=2 --dist=loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench $(NEMO)/.done
	$(BIN)/python -m benchmarks.run --nemo-python $(NEMO)/bin/python $(ARGS)

bench-versions: $(VENV)/.bench
	$(BIN)/python -m benchmarks.versions $(ARGS)

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable '.[$*]'
	touch $@

# NeMo is only a peer, and its pins conflict with ours.
$(NEMO)/.done:
	$(PYTHON) -m venv $(NEMO)
	$(NEMO)/bin/pip install --quiet "$$(grep '^torch==' constraints.txt)"
	$(NEMO)/bin/pip install --quiet 'nemo-toolkit[asr]==3.0.0' peft pyloudnorm
	touch $@
