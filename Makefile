PYTHON ?= python3
# The release that the tests are run with. Override it to get another build: make test TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo wheel test lint test-vllm test-sglang test-llama test-arm test-engines test-gpu bench-gpu gpu-report

# The demo needs the package alone. Most modules of its dependencies are never imported, so pip does not compile them.
.venv/package: pyproject.toml $(shell find logitsurgery -name '*.[ch]')
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)"
	$(BIN)/pip install --quiet --no-compile --editable . "$(TORCH)"
	touch $@

.venv/installed: .venv/package
	$(BIN)/pip install --quiet --editable ".[dev,eval,index]" "$(TORCH)"
	$(BIN)/pip install --quiet --no-deps speculators==0.9.0
	touch $@

demo: .venv/package
	$(BIN)/python demo.py

wheel: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" ./build-wheel.sh dist

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

SELECT = -m "not extended"

# An idle thread would otherwise spin on the core that the other worker needs.
test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -k "not cuda" $(SELECT)

test-vllm:
	tests/vllm_engine/install.sh .venv-vllm
	.venv-vllm/bin/pytest tests/vllm_engine $(SELECT)
	TESTED_VLLM=0.32 .venv-vllm/bin/pytest tests/vllm_engine $(SELECT)

test-sglang:
	tests/sglang_engine/install.sh .venv-sglang
	.venv-sglang/bin/pytest tests/sglang_engine $(SELECT)

test-llama: .venv/installed
	tests/llama_engine/install.sh .venv-llama b9222
	tests/llama_engine/install.sh .venv-llama ollama
	$(if $(SELECT),,PYTHON=$(BIN)/python tests/llama_engine/install.sh .venv-llama 1.0)
	$(if $(SELECT),,tests/arm/install.sh && tests/llama_engine/install.sh .venv-llama aarch64)
	$(BIN)/pytest tests/llama_engine $(SELECT)

test-arm: .venv/installed
	tests/arm/install.sh
	$(BIN)/pytest tests/arm

test-engines: SELECT =
test-engines: test test-arm test-vllm test-sglang test-llama

# These three install nothing. They run from the checkout, with the Python at hand.
test-gpu:
	$(PYTHON) -m pytest tests/gpu -k cuda

bench-gpu:
	$(PYTHON) -m benchmarks.gpu_head --device cuda

gpu-report:
	$(PYTHON) -m benchmarks.gpu_report $(REPORT_OPTIONS)
