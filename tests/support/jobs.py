"""Runs one test program under a timeout, and counts its test cases from what it prints."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

PLAIN = re.compile(r"^(?:\w+: )?(\d+) passed, (\d+) failed(?:, (\d+) skipped)?\s*$", re.M)
CHECK = re.compile(r"^\d+%: Checks: (\d+), Failures: (\d+), Errors: (\d+)", re.M)
PYTEST = re.compile(r"^=* ?((?:\d+ \w+,? )+)in [\d.]+s", re.M)
SKIP = re.compile(r"^skipped: (.*\S)", re.M)
PYTEST_SKIP = re.compile(r"^SKIPPED (.*\S)", re.M)


@dataclass
class Tally:
    passed: int = 0
    failed: int = 0
    skipped: int = 0
    reasons: list[str] = field(default_factory=list)

    def __add__(self, other: Tally) -> Tally:
        return Tally(
            self.passed + other.passed,
            self.failed + other.failed,
            self.skipped + other.skipped,
            self.reasons + other.reasons,
        )

    def __str__(self) -> str:
        return f"{self.passed} passed, {self.failed} failed, {self.skipped} skipped"


def count(output: str) -> Tally:
    """Believes a program's own closing line, or else adds up those of Check and pytest."""
    skips = SKIP.findall(output)
    reasons = skips + PYTEST_SKIP.findall(output)
    if plain := PLAIN.findall(output):
        return Tally(*(int(number or 0) for number in plain[-1]), reasons)

    tally = Tally(skipped=len(skips), reasons=reasons)
    for checks, failures, errors in CHECK.findall(output):
        tally += Tally(int(checks) - int(failures) - int(errors), int(failures) + int(errors))
    # Check takes a test that skipped itself for one that passed.
    tally.passed = max(0, tally.passed - len(skips))
    for line in PYTEST.findall(output):
        words = Counter({word: int(n) for n, word in re.findall(r"(\d+) (\w+)", line)})
        tally += Tally(
            words["passed"] + words["xpassed"],
            words["failed"] + words["error"] + words["errors"],
            words["skipped"] + words["xfailed"],
        )
    return tally


@dataclass
class Job:
    name: str
    command: list[str | Path]
    timeout: float
    environment: dict[str, str] = field(default_factory=dict)
    folder: str | Path | None = None
    single: bool = False  # it is one test case, and its exit status tells the result


@dataclass
class Outcome:
    tally: Tally
    seconds: float
    output: str
    problem: str  # what went wrong, if no test case owned up to it


class Runner:
    def __init__(self, logs: Path) -> None:
        self.logs = logs
        self.running: set[int] = set()
        logs.mkdir(parents=True, exist_ok=True)

    def run(self, job: Job) -> Outcome:
        start = time.monotonic()
        log = self.logs / (re.sub(r"\W+", "-", job.name) + ".log")
        problem = self._execute(job, log)
        output = log.read_text(errors="replace")

        tally = Tally(passed=int(not problem)) if job.single else count(output)
        if not problem and not tally.passed + tally.failed + tally.skipped:
            problem = "ran no test"
        if problem:
            tally.failed = max(tally.failed, 1)
        return Outcome(tally, time.monotonic() - start, output, problem)

    def stop(self) -> None:
        for group in list(self.running):
            signal_group(group, signal.SIGKILL)

    def _execute(self, job: Job, log: Path) -> str:
        # With a file and not a pipe, a process that a test left behind cannot hold up the run.
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    job.command,
                    cwd=job.folder,
                    env={**os.environ, **job.environment},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                return f"did not start: {error}"
        self.running.add(process.pid)
        try:
            status = process.wait(job.timeout)
        except subprocess.TimeoutExpired:
            signal_group(process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            return f"timed out after {job.timeout:g} s"
        finally:
            signal_group(process.pid, signal.SIGKILL)
            process.wait()
            self.running.discard(process.pid)
        if status < 0:
            return f"died of signal {-status}"
        return f"exited with {status}" if status else ""


def signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)
