name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 75
    env:
      OPENAI_OPENAPI_JSON: ${{ github.workspace }}/build/openai-openapi.json
    steps:
      - uses: actions/checkout@v4
        with:
          # tests/compatibility runs the previous release from the history.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ matrix.os }}
      - uses: actions/cache@v4
        if: runner.os == 'Linux'
        with:
          path: build/triton-cache
          key: triton-${{ hashFiles('constraints.txt', 'common_engine/kernels/triton/**') }}
      - name: Download OpenAI's API schema
        run: >-
          curl --fail --silent --show-error --location --retry 3 --create-dirs --output "$OPENAI_OPENAPI_JSON"
          https://raw.githubusercontent.com/openai/openai-openapi/f85dbe223d40e1a31cba812ab2d755c7e98a92a3/openapi.json
      - run: make test test-exhaustive test-chart
      - run: make test-gpu-report test-lower-bounds
        if: runner.os == 'Linux'
