name: macOS

on: [push, pull_request]

permissions:
  contents: read

jobs:
  metal:
    # GitHub's own runners have a virtual GPU, which may lack simdgroup matrices. The variable can name a real Mac.
    runs-on: ${{ vars.MACOS_RUNNER || 'macos-15' }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4

      - name: Build
        run: make

      - name: Compile every kernel with Apple's compiler
        run: cmake --build build --target metal_kernels

      - name: Check the CPU backend
        run: build/bin/quern selftest --device cpu --cases 4 --skip huge

      - name: Check the Metal backend
        shell: bash # which has pipefail
        env:
          HOSTED: ${{ runner.environment == 'github-hosted' }}
        run: |
          build/bin/quern selftest --device metal 2>&1 | tee selftest.txt && exit
          [[ $HOSTED == true ]] && grep -q "no Apple GPU" selftest.txt || exit 1
          echo "::warning::Skipped: this runner's GPU can't run the Metal kernels"
