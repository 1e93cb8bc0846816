"""Runs the program."""

import subprocess

import pytest


@pytest.fixture(scope="session")
def quern(binary):
    def run(*arguments, stdin=b"", code=0):
        result = subprocess.run([binary, *map(str, arguments)], input=stdin, capture_output=True, check=False)
        assert result.returncode == code, result.stderr
        if code != 0:
            assert result.stderr
            assert not result.stdout
        return subprocess.CompletedProcess(result.args, code, result.stdout.decode(), result.stderr.decode())

    return run
