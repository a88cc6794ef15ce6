# Everything runs in .venv, which borrows the PyTorch of $(PYTHON) if there is one.
PYTHON ?= python3
TORCH ?= torch>=2.10
VENV := .venv/bin/python

.PHONY: build demo test asan memcheck racecheck initcheck bench wheel lint format clean

build: .venv/installed
	$(VENV) build_libraries.py

demo: build
	$(VENV) -m examples.demo $(ARGS)

# The workers share the cores, so an idle thread must not spin.
PYTEST = env OMP_WAIT_POLICY=PASSIVE $(VENV) -m pytest -q --numprocesses auto --maxprocesses 8

test: build
	$(PYTEST) $(ARGS)

# Python is not built with the sanitizer, so its runtime is preloaded, and the C++ one for it to see
# exceptions. Python frees little at its exit, so leaks are left to tests/test_memory.py.
RUNTIMES = $(foreach name,libasan.so libstdc++.so,$(shell $(CXX) -print-file-name=$(name)))

asan: .venv/installed
	TORCH_POINTATTN_SANITIZE=1 $(VENV) build_libraries.py
	TORCH_POINTATTN_SANITIZE=1 LD_PRELOAD='$(RUNTIMES)' ASAN_OPTIONS=detect_leaks=0 \
		$(PYTEST) --capture=sys tests -m 'not gpu' -k 'not (test_install or no_growth)' $(ARGS)

# PyTorch's cache of memory would hide overruns and stale reads, and without it graphs cannot be
# captured. initcheck must see PyTorch's kernels write. Sizes past 2^31 would take hours, and
# memcheck counts the assertions that bad inputs are meant to trip.
memcheck initcheck: export PYTORCH_NO_CUDA_MEMORY_CACHING = 1
memcheck racecheck: OURS = --kernel-name kns=pointattn
LEFT_OUT = capture or 32_bits or launch_takes or 31_pairs or test_install or no_growth \
	or device_side

# cuBLAS's half-type products on Hopper defeat two tools. initcheck takes their results for
# unwritten, and racecheck crashes in them when it is given --kernel-name.
initcheck racecheck: LEFT_OUT += or layer_in_half or layer_attends or model_learns \
	or fuse_all_2d and (float16 or half or autocast or test_features)

# initcheck also reports stock PyTorch: in long reductions, whose idle threads read scratch memory,
# and when host threads launch at once. A suppression would not help, as the reports overflow first.
initcheck: LEFT_OUT += or subtraction-one_long_row or cannot_fit and get_indices_params \
	or several_threads

memcheck racecheck initcheck: build
	compute-sanitizer --tool $@ $(OURS) --max-connections 100 --report-api-errors no \
		--error-exitcode 1 $(VENV) -m pytest -q tests -m gpu -k 'not ($(LEFT_OUT))' $(ARGS)

wheel: .venv/installed
	TORCH_POINTATTN_CUDA=1 TORCH_CUDA_ARCH_LIST=all \
		$(VENV) -m pip wheel --no-build-isolation --no-deps --wheel-dir dist .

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
	rm -rf .venv build dist *.egg-info torch_pointattn/lib torch_pointattn/lib_sanitized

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
