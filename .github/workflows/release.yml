name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, python: "3.13", glibc: "2.28" }
          - { runner: ubuntu-24.04, python: "3.14t", glibc: "2.28" }
          - { runner: ubuntu-24.04-arm, python: "3.13", glibc: "2.28" }
          - { runner: ubuntu-24.04-arm, python: "3.14t", glibc: "2.28" }
          - { runner: windows-2022, python: "3.13" }
          - { runner: macos-14, python: "3.13" }
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: rustup toolchain install 1.94 --profile minimal && rustup default 1.94
      - run: pip wheel . --wheel-dir dist
        env:
          STACKLOOM_BUILD_GLIBC: ${{ matrix.glibc }}
      - run: pip install dist/*.whl

      - name: Read a trace
        run: |
          stackloom report tests/fixtures/version-1.loom
          python -c "import stackloom; print(stackloom.open('tests/fixtures/version-1.loom').info())"
      - name: Record with the portable capture
        if: runner.os != 'macOS'
        run: |
          stackloom record --capture portable -- python tests/workloads/split.py
          stackloom report --view cpu | grep sixty
      - name: Record with the kernel capture
        if: runner.os == 'Linux'
        run: |
          stackloom record --sudo --capture kernel -- python tests/workloads/split.py
          stackloom report --view cpu | grep sixty
      - name: Pass the ETW self-test, and record through ETW
        if: runner.os == 'Windows'
        run: |
          stackloom record --capture etw -- python tests/workloads/split.py 2>&1 | tee said.txt
          stackloom report --view cpu | grep sixty
          # The sampler takes over from a session that fails, which must not pass here.
          if grep "is the portable capture's" said.txt; then exit 1; fi

      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}-${{ matrix.python }}
          path: dist/*.whl
