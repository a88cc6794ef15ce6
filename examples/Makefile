# Builds run_package against a libtorch folder, by default that of the installed PyTorch.
PYTHON ?= python3
# Conda keeps PyTorch's headers in the environment's own folder, which a venv's prefix is not.
PACKAGE = $(shell $(PYTHON) -c 'import torch; print(torch.__path__[0])')
PLACES = $(foreach p,$(PACKAGE),$p $(abspath $p/../../../..))
LIBTORCH ?= $(firstword $(foreach p,$(PLACES),$(if $(wildcard $p/include/ATen/ATen.h),$p)))
LIBTORCH := $(LIBTORCH)
OUTPUT ?= ../build/run_package

# Nothing refers to the CUDA library by name, yet it must be loaded.
LIBRARIES = -Wl,--no-as-needed -ltorch -ltorch_cpu -lc10 -ldl \
	$(if $(wildcard $(LIBTORCH)/lib/libtorch_cuda.so),-ltorch_cuda)

$(OUTPUT): run_package.cpp
	mkdir -p $(@D)
	$(CXX) -std=c++20 -O1 -isystem $(LIBTORCH)/include $< -o $@ \
		-L$(LIBTORCH)/lib -Wl,-rpath,$(LIBTORCH)/lib $(LIBRARIES)
