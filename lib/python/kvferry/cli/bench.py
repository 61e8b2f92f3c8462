"""Runs kvferry-bench with the arguments that follow."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
from pathlib import Path

from .._native import lib
from .output import CommandError

PROGRAM = "kvferry-bench"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def find_program() -> str:
    """The one that was built with the library in use: in a wheel, a build folder, or installed."""
    folders = []
    if os.sep in lib.path:
        library = Path(lib.path).absolute().parent
        folders = [str(library), str(library.parent.parent / "bench")]
    program = shutil.which(PROGRAM, path=os.pathsep.join(folders + os.get_exec_path()))
    if program is None:
        places = "".join(f"in {folder}, " for folder in folders)
        raise CommandError(f"{PROGRAM} is not {places}on the PATH: build or install it")
    return program


def run(args: argparse.Namespace) -> int:
    program = find_program()
    # Python ignores it, and a program inherits that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execv(program, [PROGRAM, *(["--json"] if args.json else []), *args.rest])
    except OSError as error:
        raise CommandError(f"cannot run {program}: {error.strerror}") from None
