PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python
# SANDBOX is a command to run the tests under. It needs no network, since set-up comes first.
PYTEST = $(SANDBOX) $(BIN)/python -m pytest
FOR_TESTS := .venv/.installed .venv/.sglang-0.5.23 .venv/.promtool .venv/.smollm2

# A server starts in half the time with cached bytecode.
unexport PYTHONDONTWRITEBYTECODE
# SGLang builds kernels with the ninja that it installs.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# The tests' model stays in the checkout. A model that the user names comes from the usual cache.
test quick quick-scheduler quick-rest .venv/.smollm2: export HF_HUB_CACHE := $(CURDIR)/.venv/hub

.PHONY: demo quick quick-scheduler quick-rest test test-disaggregation lint memcheck gpu-report install

demo: .venv/.installed
	$(BIN)/python -m bench.demo $(if $(MODEL),--model-path "$(MODEL)")

# The real scheduler on one core and the fast tests on the other. No server starts.
quick: .venv/.smollm2
	$(MAKE) -j2 quick-scheduler quick-rest

quick-scheduler:
	OMP_NUM_THREADS=1 $(PYTEST) -q tests/scheduler

quick-rest: lint
	OMP_NUM_THREADS=1 $(PYTEST) -q tests/test_layout.py tests/media tests/vision tests/srt \
		--ignore tests/srt/test_oldest.py

# One worker runs the shared servers. The other runs the long comparisons, and then the rest.
test: $(FOR_TESTS)
	OMP_NUM_THREADS=1 $(PYTEST) -n 2 --dist loadgroup $(ARGS)

# Mooncake also needs the system's libibverbs.
test-disaggregation: .venv/.mooncake
	$(PYTEST) tests/disaggregation $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

memcheck: .venv/.installed
	tests/kernels/memcheck $(ARGS)

gpu-report: .venv/.installed
	$(if $(MODEL),,$(error Give a model: make gpu-report MODEL=Qwen/Qwen2.5-VL-7B-Instruct))
	$(BIN)/python -m bench.gpu_report --model-path "$(MODEL)" $(ARGS)

install: $(FOR_TESTS) .venv/.mooncake

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

# SGLang 1.0.1's own pins, less those that do not resolve everywhere: DeepEP and other models'
# chat renderers, which we never use, and CUDA kernels on a machine with no NVIDIA driver.
UNUSED := sgl-deep-ep sgl-deepseek-recipe tml-renderers
ifeq ($(shell command -v nvidia-smi),)
UNUSED += sglang-kernel sgl-deep-gemm sgl-fa3 sgl-flash-mla nccl-extensions
endif

.venv/.installed: pyproject.toml setup.py | $(BIN)/uv
	printf '%s\n' $(UNUSED) | $(INSTALL) --exact --excludes - --editable ".[dev]" sglang==1.0.1
	touch $@

# It runs on 1.0.1's pins, with the one package that it imports and they lack.
.venv/.sglang-0.5.23: .venv/.installed
	$(INSTALL) --no-deps --target .venv/sglang-0.5.23 sglang==0.5.23 orjson
	touch $@

.venv/.promtool: | .venv/.installed
	command -v promtool || tests/fetch-promtool $(BIN)
	touch $@

.venv/.smollm2: | .venv/.installed
	$(BIN)/python -c "from bench.harness.language import pretrained; pretrained()"
	touch $@

.venv/.mooncake: .venv/.installed
	$(INSTALL) mooncake-transfer-engine-non-cuda
	touch $@
