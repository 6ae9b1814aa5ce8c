PYTHON ?= python3
VENV ?= .venv
NEMO ?= .venv-nemo
FLOORS ?= .venv-floors
BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-floors lint bench bench-hd bench-versions bench-nemo-training

demo: $(VENV)/.base
	$(BIN)/dali-pipelines demo

# The tests start hundreds of processes, which must not each compile the source.
test: $(VENV)/.dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --numprocesses=2 --dist=loadfile $(ARGS)

test-floors: $(FLOORS)/.done
	$(FLOORS)/bin/pytest -q --numprocesses=2 --dist=loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench $(NEMO)/.done
	$(BIN)/python -m benchmarks.run --nemo-python $(NEMO)/bin/python $(ARGS)

bench-hd: $(VENV)/.bench
	$(BIN)/python -m benchmarks.hd $(ARGS)

bench-versions: $(VENV)/.bench
	$(BIN)/python -m benchmarks.versions $(ARGS)

bench-nemo-training: $(NEMO)/.with-ours
	$(NEMO)/bin/python -m benchmarks.nemo_training $(ARGS)

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable '.[$*]'
	touch $@

# Each "name>=version" of the project's dependencies is pinned to that version. pip would
# search for many minutes for tools that fit them, and uv takes seconds.
$(FLOORS)/.done: pyproject.toml
	$(PYTHON) -m venv $(FLOORS)
	sed '1,/^\[project\]/d' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/' \
		> $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install --quiet uv
	$(FLOORS)/bin/uv pip install --quiet --python $(FLOORS) --constraint $(FLOORS)/floors.txt \
		--editable '.[dev]'
	touch $@

# NeMo is only a peer, and its pins conflict with constraints.txt.
$(NEMO)/.done:
	$(PYTHON) -m venv $(NEMO)
	$(NEMO)/bin/pip install --quiet "$$(grep '^torch==' constraints.txt)"
	$(NEMO)/bin/pip install --quiet 'nemo-toolkit[asr]==3.0.0' peft pyloudnorm
	touch $@

$(NEMO)/.with-ours: $(NEMO)/.done pyproject.toml
	$(NEMO)/bin/pip install --quiet --editable .
	touch $@
