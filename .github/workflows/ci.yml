name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: Lint, CUDA build and tests
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - run: .ci/run

  test:
    name: All tests, ${{ matrix.name }}
    runs-on: ${{ matrix.runner || 'ubuntu-24.04' }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: oldest PyTorch and Python, torch: torch==2.10.0, python: "3.10" }
          - { name: oldest PyTorch with ONNX Runtime, torch: torch==2.10.0, python: "3.11" }
          - { name: newest PyTorch and clang, torch: torch, python: "3.13", cxx: clang++ }
          - { name: aarch64, torch: torch==2.13.0, python: "3.12", runner: ubuntu-24.04-arm }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: pip install '${{ matrix.torch }}'
      - run: make test CXX=${{ matrix.cxx || 'g++' }}

  release:
    name: Release files
    if: github.ref_type == 'tag'
    needs: [check, test]
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - run: make wheel TORCH=torch==2.13.0
      - run: .ci/check-install .venv/bin/python dist/*.whl
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist/
