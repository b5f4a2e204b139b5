PYTHON ?= python3
VENV ?= .venv
WORKERS ?= --numprocesses=auto --maxprocesses=4 --dist=worksteal
BIN = $(VENV)/bin

.PHONY: demo test test-all lint docs bench
.PHONY: test-gpu bench-gpu

demo: $(VENV)/examples.installed
	$(BIN)/python examples/train_resnet.py

test: $(VENV)/test.installed
	$(BIN)/python -m pytest -q $(WORKERS) -m "not slow"

test-all: $(VENV)/test.installed
	$(BIN)/python -m pytest -q $(WORKERS)

lint: $(VENV)/test.installed $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/docs.installed
	$(BIN)/mkdocs build --strict
	@echo "To read and search it: $(BIN)/python -m http.server --bind 127.0.0.1 --directory site"

# Without its dependencies, OpenVINO has no package for reporting usage.
bench: $(VENV)/bench.installed
	$(BIN)/python -m pip install --quiet --no-deps openvino
	$(BIN)/python -m benchmarks.run

# These two install nothing, so that they run with no network: $(PYTHON) must have CuPy and cuDNN.
test-gpu:
	$(PYTHON) tests/gpu/run_on_gpu.py

bench-gpu:
	$(PYTHON) -m benchmarks.gpu

# One stamp for each extra in pyproject.toml.
$(VENV)/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
