# Builds lanecheck once, runs the full matrix in four shards, and merges their reports.
# On a runner with a GPU, build in an image that has the CUDA Toolkit; verify then uses the GPU.
name: lanecheck
on: [push, pull_request]

jobs:
  build:
    runs-on: ubuntu-latest
    container: gcc:16
    steps:
      - uses: actions/checkout@v5
      - run: apt-get update && apt-get install -y pipx && PIPX_BIN_DIR=/usr/local/bin pipx install 'cmake>=4.4'
      - run: make program && cmake --install build --prefix lanecheck && tar czf lanecheck.tgz lanecheck
      - uses: actions/upload-artifact@v7
        with: { name: program, path: lanecheck.tgz }

  verify:
    needs: build
    runs-on: ubuntu-latest
    container: gcc:16 # The program needs the glibc of the image that built it.
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/download-artifact@v8
        with: { name: program }
      - run: tar xzf lanecheck.tgz
      - run: lanecheck/bin/lanecheck verify --matrix full --shard ${{ matrix.shard }}/4 --json shard-${{ matrix.shard }}.json
      - uses: actions/upload-artifact@v7
        if: always()
        with: { name: "shard-${{ matrix.shard }}", path: shard-*.json }

  report:
    needs: verify
    if: always()
    runs-on: ubuntu-latest
    container: gcc:16 # The program needs the glibc of the image that built it.
    steps:
      - uses: actions/download-artifact@v8
        with: { merge-multiple: true }
      - run: tar xzf lanecheck.tgz
      - run: lanecheck/bin/lanecheck report shard-*.json --html report.html --junit junit.xml
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report
          path: |
            report.html
            junit.xml
