PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python

# A server starts in half the time with cached bytecode.
unexport PYTHONDONTWRITEBYTECODE
# SGLang builds kernels with the ninja that it installs.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo quick quick-scheduler quick-rest test test-disaggregation lint memcheck gpu-report install

demo: .venv/.installed
	$(BIN)/python -m bench.demo $(if $(MODEL),--model-path "$(MODEL)")

# The real scheduler on one core and the fast tests on the other. No server starts.
quick: .venv/.installed
	$(MAKE) -j2 quick-scheduler quick-rest

quick-scheduler:
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q tests/scheduler

quick-rest: lint
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q tests/test_layout.py tests/media tests/vision tests/srt \
		--ignore tests/srt/test_oldest.py

# One worker runs the servers, one at a time, while the other runs the rest.
test: .venv/.installed .venv/.sglang-0.5.23
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

# Mooncake also needs the system's libibverbs.
test-disaggregation: .venv/.mooncake
	$(BIN)/python -m pytest tests/disaggregation $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

memcheck: .venv/.installed
	tests/kernels/memcheck $(ARGS)

gpu-report: .venv/.installed .venv/.sglang-0.5.23
	$(if $(MODEL),,$(error Give a model: make gpu-report MODEL=Qwen/Qwen2.5-VL-7B-Instruct))
	$(BIN)/python -m bench.gpu_report --model-path "$(MODEL)" $(ARGS)

install: .venv/.installed .venv/.sglang-0.5.23 .venv/.mooncake

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

# SGLang 1.0.1's own pins do not resolve everywhere. It runs on those of 0.5.23, and two more.
.venv/.installed: pyproject.toml setup.py | $(BIN)/uv
	$(INSTALL) --editable ".[dev]" sglang==0.5.23 blake3 meteorjson
	$(INSTALL) --no-deps sglang==1.0.1
	touch $@

.venv/.sglang-0.5.23: | .venv/.installed
	$(INSTALL) --no-deps --target .venv/sglang-0.5.23 sglang==0.5.23
	touch $@

.venv/.mooncake: | .venv/.installed
	$(INSTALL) mooncake-transfer-engine-non-cuda
	touch $@
