import os
import shlex
import subprocess

# What is tested here is the packaging, so the builds are as quick as can be.
OPTIONS = [
    *shlex.split(os.environ.get("KVFERRY_MESON_OPTIONS", "")),
    "-Doptimization=0",
    "-Ddebug=false",
]
TINY_BENCH = ["--runs", "4K", "--size", "64K", "--repeats", "1"]


def run(*command, cwd=None, **variables):
    """Gives a command's output. None of the variables that point into the checkout reach it."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("KVFERRY_") and name != "PYTHONPATH"
    }
    result = subprocess.run(
        command,
        cwd=cwd,
        env={**environment, **variables},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
