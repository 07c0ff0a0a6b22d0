# Each job calls make, as docs/testing.md describes.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      gpu:
        description: Also run on a self-hosted runner that has a GPU
        type: boolean

permissions:
  contents: read

jobs:
  cuda:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    container: nvidia/cuda:${{ matrix.toolkit }}-devel-ubuntu24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: lint and test, target: test, toolkit: 13.0.0, gpus: 8.0 9.0a }
          - { name: CUDA 13, target: build, toolkit: 13.0.0, gpus: 8.0 8.9 9.0a 10.0 12.0 }
          - { name: CUDA 12.8, target: build, toolkit: 12.8.1, gpus: 8.0 8.9 9.0a 10.0 12.0 }
    env:
      PIP_NO_CACHE_DIR: 1
      TORCH_CUDA_ARCH_LIST: ${{ matrix.gpus }}
    steps:
      - run: apt-get update && apt-get install --yes git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: make ${{ matrix.target }}

  cpu:
    name: ${{ matrix.target }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        target: [fuzz, sanitize-cpu, test-installs, test-vllm]
    env:
      MIRGEMM_CPU_ONLY: 1
      PIP_NO_CACHE_DIR: 1
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # test-installs clones the checkout
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make build
      - run: make ${{ matrix.target }}

  gpu:
    if: inputs.gpu
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v4
      - run: make build
      - run: make test-gpu
      - run: make fuzz
      - run: make sanitize-gpu
