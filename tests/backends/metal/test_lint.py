"""The lint finds what Metal refuses."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
KERNELS = ROOT / "src/backends/metal/kernels"


def lint(*files):
    return subprocess.run([sys.executable, ROOT / "scripts/lint_metal.py", *files], capture_output=True, text=True)


def test_the_kernels_pass():
    result = lint(*KERNELS.glob("*.metal"))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("inline float f(float x) { return double(x); }", "no such type"),
        ("inline void f() { goto end; }", "no such keyword"),
        ("inline int f(int vertex) { return 0; }", "reserves"),
        ("#include <cmath>", "no C++ library"),
        ("struct B : A {};", "derived"),
        ("inline void f() { const auto g = [&](int i) { return i; }; }", "lambdas"),
        ("inline void f(A a) { const auto [x, y] = a; }", "C++14"),
        ("inline void f(const Row& row) {}", "address space"),
        ("inline void f(device int* a) { auto b = reinterpret_cast<vec<int, 4>*>(a); }", "address space"),
        ("constexpr int kSize = 4;", "must be `constant`"),
        ("struct A {\n  static constexpr int kSize = 4;\n};", "must be `constant`"),
        ("inline void f() { static int count = 0; }", "thread's own"),
        ("inline void f() { threadgroup float tile[64]; }", "thread's own"),
        ("inline void f(thread Q4_K& block) {}", "classes of formats"),
        ("#ifdef __CUDACC__\n#elif defined(__METAL_VERSION__)\nusing T = double;\n#endif", "no such type"),
    ],
)
def test_a_fault_is_found(tmp_path, source, problem):
    (tmp_path / "a.metal").write_text(f"// double\n{source}\n")
    result = lint(tmp_path / "a.metal")
    assert result.returncode == 1
    assert [problem in line and "a.metal:1:" not in line for line in result.stderr.splitlines()] == [True]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("thread_index_in_simdgroup", "thread_index_in_simd_group"),
        ("buffer(1)", "buffer(0)"),
        ("threadgroup(0)", "threadgroup(1)"),
        ("uint2 grid", "uint grid"),
        ("[[threadgroups_per_grid]]", "[[threads_per_threadgroup]]"),
    ],
)
def test_a_wrong_parameter_is_found(tmp_path, right, wrong):
    (tmp_path / "a.metal").write_text((KERNELS / "threads.metal").read_text().replace(right, wrong))
    assert wrong in lint(tmp_path / "a.metal").stderr
