name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.name }}
    runs-on: ubuntu-22.04  # The wheel needs the glibc and libstdc++ that it was built with.
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Lint and test, run: .ci/run }
          - { name: Wheel, run: make wheel TORCH=torch==2.13.0 }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Install nvcc
        run: |
          pip install --target "$RUNNER_TEMP/cuda" 'cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]==13.0.2'
          echo "CUDA_HOME=$RUNNER_TEMP/cuda/nvidia/cu13" >> "$GITHUB_ENV"
          echo "LIBRARY_PATH=$RUNNER_TEMP/cuda/nvidia/cu13/lib" >> "$GITHUB_ENV"
      - run: ${{ matrix.run }}
      - if: matrix.name == 'Wheel'
        uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
