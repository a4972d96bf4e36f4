PYTHON ?= python3
VENV ?= .venv
# The release that the tests run on. Any from 2.11 works: make TORCH=torch
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

BENCH_MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PEER := .venv-openvino
PEER_MODEL := $(PEER)/models/$(notdir $(BENCH_MODEL))

.PHONY: install demo test test-full lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml CMakeLists.txt $(wildcard src/recaption/kernels/csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

test-full: $(INSTALLED)
	$(BIN)/pytest -m 'slow or not slow' $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror src/recaption/kernels/csrc/*
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench CAPTIONS=captions.jsonl
bench: $(INSTALLED) $(PEER_MODEL)/openvino_model.xml
	$(BIN)/python benchmarks/rewrite_workload.py '$(CAPTIONS)' --model $(BENCH_MODEL) \
		--openvino $(PEER)/bin/python $(PEER_MODEL) $(ARGS)

$(PEER)/.installed:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install --quiet '$(TORCH)' openvino-genai 'optimum-intel[openvino]'
	$(PEER)/bin/python -m pip uninstall --quiet --yes torchvision
	touch $@

$(PEER_MODEL)/openvino_model.xml: | $(PEER)/.installed
	$(PEER)/bin/optimum-cli export openvino --model $(BENCH_MODEL) --weight-format int8 \
		--task text-generation-with-past $(PEER_MODEL)
