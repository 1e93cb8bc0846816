"""What `cmake --install` gives works away from the build folder."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def build(binary):
    folder = Path(binary).parents[1]
    if not (folder / "cmake_install.cmake").exists():
        pytest.skip("the program isn't in its build folder")
    return folder


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def examples(prefix):
    source = shutil.copytree(ROOT / "examples", prefix.parent / "examples")
    run("cmake", "-S", source, "-B", source / "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", source / "build")
    return source / "build"


def test_the_operations_example(examples):
    assert [float(line) for line in run(examples / "example_operations").split()] == pytest.approx([1, 2, 3] * 2, 1e-3)


def test_the_generation_example(examples, scripted_model):
    assert run(examples / "example_generate", scripted_model, "a") == "bcd\n"


def test_the_chat_example(examples, chat_model):
    assert run(examples / "example_chat", chat_model, "a", "t") == "bcd\ns\n"


def test_the_program(prefix, scripted_model):
    assert run(prefix / "bin/quern", "run", scripted_model, "a") == "bcd\n"


def test_no_library_comes_from_the_source_tree(prefix):
    for file in (prefix / "bin/quern", next(prefix.glob("lib*/libquern.so"))):
        libraries = run("ldd", file)
        assert str(ROOT) not in libraries
        assert "not found" not in libraries


def test_the_library_defines_every_public_function(prefix):
    symbols = run("nm", "--dynamic", "--defined-only", "--demangle", next(prefix.glob("lib*/libquern.so")))
    headers = "".join(header.read_text() for header in (prefix / "include/quern").iterdir())
    declared = set(re.findall(r"^(?!using|constexpr)\w[\w:<>& ]* (\w+)\(", headers, re.MULTILINE))
    assert {"matmul", "all_formats", "parse_device"} <= declared
    assert declared <= set(re.findall(r" quern::(?:metal::)?(\w+)[\[(]", symbols))
    assert " cudaMalloc" not in symbols


def test_the_files_of_a_wheel(build, tmp_path):
    shutil.copytree(ROOT / "python/quern", tmp_path / "quern")
    run("cmake", "--install", build, "--component", "python", "--prefix", tmp_path)
    code = "import quern; print(quern.__file__, quern.formats()['Q8_0'].block_bytes)"
    output = run(sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert output == f"{tmp_path}/quern/__init__.py 34\n"


@pytest.mark.parametrize("page", ["api.md", "operations.md"])
def test_the_code_in_the_docs_is_from_the_examples(page):
    examples = " ".join("".join(file.read_text() for file in (ROOT / "examples").glob("*.cc")).split())
    blocks = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        assert " ".join(block.split()) in examples
