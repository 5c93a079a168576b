PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PIP := $(BIN)/pip install --quiet -c constraints.txt
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: help install demo run sweep ui lint test test-long test-slow browser-check wheel-check bench gpu-check method-check

help: ## List the targets. ARGS= passes overrides or options.
	@awk -F':.*## ' '/^[a-z-]+:.*## /{printf "%-14s %s\n", $$1, $$2}' Makefile

install: $(READY) ## Build .venv

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv; this takes a few minutes."
	$(PIP) -e '.[dev]'
	touch $@

.venv/.extra-%: $(READY)
	$(PIP) -e '.[$*]'
	touch $@

demo: $(READY) ## Train and route Flan-T5 small and base on the built-in tasks
	$(BIN)/disrouter run experiment=demo $(ARGS)

run: $(READY) ## disrouter run
	$(BIN)/disrouter run $(ARGS)

sweep: $(READY) ## disrouter run -m; by default, the demo at three values of alpha
	$(BIN)/disrouter run -m $(or $(ARGS),experiment=demo alpha=0.2$(comma)0.5$(comma)0.8)
comma := ,

ui: $(READY) ## Open MLflow on mlruns/
	$(BIN)/disrouter ui $(ARGS)

lint: $(READY) ## ruff on all code, mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(READY) ## The tests, which need no network
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-long: $(READY) ## Tests that run several whole jobs, or kill processes
	$(BIN)/pytest -n 2 --dist loadgroup -m long $(ARGS)

test-slow: .venv/.extra-submitit .venv/.extra-ray ## Tests that start real servers and clusters
	$(BIN)/pytest -m slow $(ARGS)

browser-check: .venv/.extra-browser ## Drive the MLflow UI and the report in Chromium, after a sweep
	$(BIN)/python bench/browser_check.py $(ARGS)

wheel-check: $(READY) ## Install the wheel in a new environment and run it in an empty folder
	bench/wheel_check.sh

bench: .venv/.extra-bench ## Time the engine beside its peers, then sweeps and large inputs
	$(BIN)/python bench/speed.py $(ARGS)
	$(BIN)/python bench/scale.py $(ARGS)

gpu-check: $(READY) ## Time the engine on Qwen2.5 shapes, then run the whole recipe on a tiny pool
	$(BIN)/python bench/gpu_check.py $(ARGS)

method-check: $(READY) ## Check what the paper predicts, on a tiny pool trained from scratch
	$(BIN)/python bench/method_check.py $(ARGS)
