import shutil
from pathlib import Path

import pytest
from commands import run

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The working tree as a repository of its own, with nothing that git ignores."""
    copy = tmp_path_factory.mktemp("source")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "copy", cwd=copy)
    return copy


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
