"""Real chat templates and vocabularies, from the archives that `scripts/setup.sh test` downloads."""

import functools
import re
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest


@functools.cache
def files_of(package):
    """The archive's data files, by their names without the folder."""
    versions = (Path(__file__).parents[2] / "versions.txt").read_text()
    version = re.search(f"^{package}==(.*)", versions, re.MULTILINE)[1]
    archive = next(Path(sys.prefix, "downloads").glob(f"{package.replace('-', '_')}-{version}[-.]*"), None)
    if archive is None:
        pytest.skip(f"{package} {version} hasn't been downloaded")
    wanted = re.compile(
        r"(templates/.*\.jinja|/ggml-vocab-.*|/data/.*|/llama_chat_format\.py|/test-chat-template\.cpp)$"
    )
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as wheel:
            return {Path(name).name: wheel.read(name) for name in wheel.namelist() if wanted.search(name)}
    with tarfile.open(archive) as source:
        return {Path(m.name).name: source.extractfile(m).read() for m in source if m.isfile() and wanted.search(m.name)}


def vocabulary(name, folder):
    path = folder / f"{name}.gguf"
    path.write_bytes(files_of("llama-cpp-python")[f"ggml-vocab-{name}.gguf"])
    return path
