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
    env:
      CUDA_HOME: /usr/local/cuda-13.0
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install nvcc
        run: |
          wget -q https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2204/x86_64/cuda-keyring_1.1-1_all.deb -P "$RUNNER_TEMP"
          sudo dpkg -i "$RUNNER_TEMP/cuda-keyring_1.1-1_all.deb"
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends cuda-nvcc-13-0 cuda-cudart-dev-13-0 cuda-cccl-13-0
          echo "$CUDA_HOME/bin" >> "$GITHUB_PATH"
      - name: Install PyTorch for the CPU, which make borrows
        run: pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - run: ${{ matrix.run }}
      - if: matrix.name == 'Wheel'
        uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
