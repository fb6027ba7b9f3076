PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := setup.py pyproject.toml $(shell find tf_mkl_passes/kernels/src -type f)

.PHONY: setup demo test lint clean

setup: $(VENV)/.installed

# The build runs in this environment, so that TensorFlow is downloaded only once.
$(VENV)/.build-tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "setuptools>=77" tensorflow \
		"onednn-devel-cpu-gomp==2023.2.0; sys_platform == 'linux' and platform_machine == 'x86_64'"
	touch $@

$(VENV)/.installed: $(VENV)/.build-tools $(SOURCES)
	$(BIN)/pip install -q --no-build-isolation -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/tf-mkl-passes demo

test: setup
	$(BIN)/pytest -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build dist *.egg-info tf_mkl_passes/kernels/*.so
