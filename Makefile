PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench samples clean

demo: $(VENV)/.installed-report
	$(BIN)/hesscli exact sample_models/model.h5
	$(BIN)/hesscli check sample_models/model.h5 --eps 1e-4

test: $(VENV)/.installed-test
	$(BIN)/pytest -q -n auto

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The two variables, where set, hold NumPy to an older BLAS kernel.
bench: $(VENV)/.installed-peers
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(SUITES)

samples: $(VENV)/.installed-report
	$(BIN)/python sample_models/make.py

clean:
	rm -rf $(VENV) .mypy_cache .pytest_cache .ruff_cache .import_linter_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# curvlinops and laplace-torch would bring in torchvision, which the benchmarks do not use.
$(VENV)/.installed-peers: $(VENV)/.installed-bench
	$(BIN)/python -m pip install --quiet --no-deps curvlinops-for-pytorch einconv laplace-torch linear_operator pyhessian
	touch $@

# Installs the project with one of its extras.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(BIN)/python -m compileall -q hesscli
	touch $@
