"""The commands that need no model: selftest and bench --ops."""

import json
import re

import pytest

SELFTEST = ("selftest", "--device", "cpu")
BENCH = ("bench", "--ops", "--device", "cpu", "--shape", "48x512", "--tokens", "1,3")


def groups(result):
    """The counts of passed tests and of cases in each row of the report."""
    rows = re.findall(r"^(\w+) +(\d+) +0 +0 +(\d+) ", result.stdout, re.MULTILINE)
    return {name: (int(passed), int(cases)) for name, passed, cases in rows}


def test_selftest_runs_what_is_asked_for(quern):
    result = quern(*SELFTEST, "--filter", "rope.,argmax.random", "--skip", "huge,_rows", "--cases", 3, "--seed", 41)
    assert result.stdout.startswith("cpu, seed 41\n")
    assert groups(result) == {"rope": (2, 6), "argmax": (1, 3)}
    assert re.search(r"\n3 passed, 0 failed and 0 skipped in [\d.]+ s\n$", result.stdout)


def test_selftest_has_the_tests_of_plans(quern):
    assert "\n1 passed, 0 failed" in quern(*SELFTEST, "--filter", "PlanBatches.ReusePages").stdout


def test_selftest_says_why_it_skips(quern):
    result = quern("selftest", "--device", "reference", "--filter", "copy.huge", "--skip", "strides")
    assert "skipped copy.huge: the reference would take minutes\n" in result.stdout


def test_shards_share_the_tests(quern, monkeypatch):
    monkeypatch.setenv("GTEST_TOTAL_SHARDS", "3")
    found = []
    for shard in range(3):
        monkeypatch.setenv("GTEST_SHARD_INDEX", str(shard))
        found += groups(quern(*SELFTEST, "--filter", "add.random,div.random", "--cases", 1))
    assert sorted(found) == ["add", "div"]


@pytest.mark.parametrize("command", [SELFTEST, BENCH])
def test_a_filter_that_matches_nothing_is_an_error(quern, command):
    assert "millstone" in quern(*command, "--filter", "millstone", code=1).stderr


@pytest.mark.parametrize("command", [("selftest",), ("bench", "--ops")])
def test_a_missing_device_is_an_error(quern, command):
    assert "cuda:99" in quern(*command, "--device", "cuda:99", code=1).stderr


def test_bench_counts_the_work_of_each_row(quern):
    report = json.loads(quern(*BENCH, "--filter", "Q4_K 48,add f16 one row", "--json").stdout)
    add, one, three = report["rows"]
    assert (report["device"], add["name"], add["limit"]) == ("cpu", "add f16 one row", "copy")
    assert (add["bytes"], add["operations"]) == (2 * 2**27 + 2 * 4096, 0)
    for row, tokens in [(one, 1), (three, 3)]:
        assert row["name"] == f"matmul Q4_K 48x512 tokens {tokens}"
        assert (row["bytes"], row["operations"]) == (48 * 2 * 144 + 4 * tokens * (48 + 512), 2 * tokens * 48 * 512)
    for row in report["rows"]:
        amount = row["bytes"] if row["limit"] in ("copy", "read") else row["operations"]
        assert row["share"] == pytest.approx(amount / row["seconds"] / report["peaks"][row["limit"]])


def test_bench_prints_a_table(quern):
    device, *peaks, row = quern(*BENCH, "--filter", "Q8_0 48x512 tokens 3").stdout.splitlines()
    assert (device, [line.split()[0] for line in peaks]) == ("cpu", ["copy", "read", "float", "quantized"])
    assert re.fullmatch(r"matmul Q8_0 48x512 tokens 3 +[\d.]+ us +[\d.]+ G(B|op)/s +\d+% of \w+", row)
