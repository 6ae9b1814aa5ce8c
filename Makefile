PYTHON ?= python3
VENV ?= .venv
NEMO ?= .venv-nemo
FLOORS ?= .venv-floors
FUZZ_SECONDS ?= 600
ASAN = detect_leaks=0:allocator_may_return_null=1:log_path=$$PWD/finding
BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
CONFIG = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.$(1))')
CSRC = python_ops/media/video/csrc
CORE := python_ops/media/video/_core$(call CONFIG,get_config_var("EXT_SUFFIX"))
COMPILE = $(CC) -Wall -Wextra -Werror -shared -fPIC -g -I$(call CONFIG,get_path("include"))

.PHONY: demo test test-floors test-layout test-sanitized lint bench bench-versions bench-nemo-training

demo: $(VENV)/.base $(CORE)
	$(BIN)/dali-pipelines demo

# The tests start hundreds of processes, which must not each compile the source.
test: $(VENV)/.dev $(CORE)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --numprocesses=2 --dist=loadfile $(ARGS)

test-floors: $(FLOORS)/.done
	$(FLOORS)/bin/pytest -q --numprocesses=2 --dist=loadfile $(ARGS)

# FFMPEG is a folder with FFmpeg's include/. Run it before admitting a new major version.
test-layout: $(VENV)/.dev
	$(BIN)/python -m tests.native.layout $(FFMPEG)

# A copy of the tree, with the core built for AddressSanitizer and UndefinedBehaviorSanitizer.
test-sanitized: $(VENV)/.dev
	rm -rf build/sanitized && mkdir -p build/sanitized
	cp -r dali_pipelines python_ops tests pyproject.toml build/sanitized
	$(COMPILE) -O1 -fsanitize=address,undefined -fno-sanitize-recover=all \
		$(CSRC)/*.c -o build/sanitized/$(CORE)
	cd build/sanitized && export PYTHONPATH=$$PWD PYTHONMALLOC=malloc ASAN_OPTIONS=$(ASAN) \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	&& $(abspath $(BIN))/pytest -q --numprocesses=2 tests/python_ops/media tests/dali_pipelines/video \
	&& $(abspath $(BIN))/python -m tests.native.fuzz $(FUZZ_SECONDS)
	! ls build/sanitized/finding.* 2>/dev/null

lint: $(VENV)/.dev
	$(COMPILE) -O3 $(CSRC)/*.c -o /dev/null
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench $(CORE) $(NEMO)/.done
	$(BIN)/python -m benchmarks.run --nemo-python $(NEMO)/bin/python $(ARGS)

bench-versions: $(VENV)/.bench $(CORE)
	$(BIN)/python -m benchmarks.versions $(ARGS)

bench-nemo-training: $(NEMO)/.with-ours
	$(NEMO)/bin/python -m benchmarks.nemo_training $(ARGS)

# pip builds the core too. This builds it again when its source has changed.
$(CORE): $(wildcard $(CSRC)/*)
	$(COMPILE) -O3 $(CSRC)/*.c -o $@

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
