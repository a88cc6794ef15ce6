# Everything runs in .venv, which borrows the PyTorch of $(PYTHON) if there is one.
PYTHON ?= python3
TORCH ?= torch>=2.10
VENV := .venv/bin/python

.PHONY: build demo test bench lint format clean

build: .venv/installed
	$(VENV) build_libraries.py

demo: build
	$(VENV) -m examples.demo $(ARGS)

# The workers share the cores, so an idle thread must not spin.
test: build
	OMP_WAIT_POLICY=PASSIVE $(VENV) -m pytest -q --numprocesses auto --maxprocesses 8 $(ARGS)

bench: build .venv/peers
	$(VENV) -m benchmarks $(ARGS)

NATIVE = $(shell find csrc examples -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')
CLANG_FORMAT = $(VENV) -c 'import clang_format; clang_format.clang_format()'

lint: .venv/linters
	$(VENV) -m ruff check .
	$(VENV) -m ruff format --check .
	$(VENV) -m mypy
	@$(CLANG_FORMAT) --dry-run --Werror $(NATIVE)

format: .venv/linters
	$(VENV) -m ruff format .
	@$(CLANG_FORMAT) -i $(NATIVE)

clean:
	rm -rf .venv build dist *.egg-info torch_pointattn/lib

TORCH_PARENT = import importlib.util, os; spec = importlib.util.find_spec("torch"); \
	print(os.path.dirname(os.path.dirname(spec.origin)) if spec else "")
SITE_PACKAGES = import sysconfig; print(sysconfig.get_path("purelib"))

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PYTHON) -c '$(TORCH_PARENT)' > "$$($(VENV) -c '$(SITE_PACKAGES)')/installed_torch.pth"
	$(VENV) -m pip install --quiet 'setuptools>=77' ninja '$(TORCH)'
	$(VENV) build_libraries.py
	$(VENV) -m pip install --quiet --no-build-isolation --editable '.[test]'
	touch $@

.venv/linters: .venv/installed
	$(VENV) -m pip install --quiet --no-build-isolation --editable '.[lint]'
	touch $@

.venv/peers: .venv/installed
	$(VENV) -m pip install --quiet --no-build-isolation --editable '.[bench]'
	touch $@
