"""The runner must never take a broken suite for a good one."""

import time
from pathlib import Path

import pytest
from jobs import Job, Runner, Tally, count

CHECK_PASSES = "100%: Checks: 3, Failures: 0, Errors: 0"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("60%: Checks: 5, Failures: 1, Errors: 1\n" + CHECK_PASSES, (6, 2, 0)),
        ("skipped: needs_a_gpu: no GPU\n" + CHECK_PASSES, (2, 0, 1)),
        ("1 failed, 4 passed, 2 skipped, 1 warning, 3 errors in 61.20s (0:01:01)", (4, 4, 2)),
        ("===== 7 passed in 0.12s =====\n" + CHECK_PASSES, (10, 0, 0)),
        (CHECK_PASSES + "\n9 passed, 1 failed, 2 skipped\r\n", (9, 1, 2)),
    ],
)
def test_cases_are_counted_from_each_kind_of_closing_line(output, expected):
    tally = count(output)
    assert (tally.passed, tally.failed, tally.skipped) == expected


def test_each_skip_keeps_its_reason():
    tally = count("skipped: one: no GPU\nSKIPPED [1] a.py:3: no torch\n1 skipped in 0.1s")
    assert tally == Tally(0, 0, 2, ["one: no GPU", "[1] a.py:3: no torch"])


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("true", "ran no test"),
        ("echo 0 passed, 0 failed, 0 skipped", "ran no test"),
        (f"echo '{CHECK_PASSES}'; kill -KILL $$", "died of signal 9"),
        (f"echo '{CHECK_PASSES}'; exit 3", "exited with 3"),
    ],
)
def test_a_crash_or_an_empty_suite_is_a_failure(tmp_path, script, problem):
    outcome = Runner(tmp_path).run(Job("job", ["sh", "-c", script], 60))
    assert (outcome.tally.failed, outcome.problem) == (1, problem)


def test_a_hang_is_a_failure(tmp_path):
    outcome = Runner(tmp_path).run(Job("job", ["sleep", "600"], 0.1))
    assert (outcome.tally.failed, outcome.problem) == (1, "timed out after 0.1 s")


def test_a_missing_program_is_a_failure(tmp_path):
    assert Runner(tmp_path).run(Job("job", [tmp_path / "none"], 60)).tally.failed == 1


def test_no_process_outlives_its_job(tmp_path):
    outcome = Runner(tmp_path).run(Job("job", ["sh", "-c", "sleep 600 & echo $!"], 60, single=True))
    deadline = time.monotonic() + 60
    while is_running(int(outcome.output)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False
