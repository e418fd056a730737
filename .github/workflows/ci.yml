name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
env:
  WANDB_ERROR_REPORTING: "false"
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: .ci/run

  elsewhere:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: macOS, os: macos-latest, python: "3.11" }
          # The tests in tests/jobs send POSIX signals and set limits on resources.
          - { name: Windows, os: windows-latest, python: "3.11", skip: --ignore=tests/jobs }
          - { name: newest Python, os: ubuntu-latest, python: "3.x" }
          - { name: lowest versions, os: ubuntu-latest, python: "3.11", lowest: true }
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - if: matrix.lowest
        run: python .ci/lowest_versions.py > constraints.txt
      - run: python -m pip install --constraint constraints.txt --editable '.[dev]'
      - run: fa-run -m mode=BP,DFA,DRTP epochs=1 wandb.mode=offline > table.txt
      - run: pytest -q --numprocesses=2 -m 'not zoo and not download' ${{ matrix.skip }}
        env:
          OMP_NUM_THREADS: "1"
