"""The `kvferry` command. Each subcommand is a module with add_arguments(parser) and run(args)."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence

import kvferry

from .output import CommandError, printable

COMMANDS = {
    "doctor": "check this host, and the ways to a peer",
    "plan": "show which rank sends what to which, for a model and two sides",
    "bench": "measure transfers",
    "store": "run or inspect a store",
}


def _make_parser(chosen: str | None) -> argparse.ArgumentParser:
    """Only the chosen subcommand is imported."""
    parser = argparse.ArgumentParser(
        prog="kvferry", description="Moves KV caches from prefill workers to decode workers."
    )
    parser.add_argument("--version", action="store_true", help="print the library's version")
    parser.add_argument("--json", action="store_true", help="print JSON")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            conflict_handler="resolve",
        )
        if name == chosen:
            module = importlib.import_module(f".{name}", __name__)
            command.description = module.__doc__
            # With a default here, a --json before the subcommand would be overwritten.
            command.add_argument(
                "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
            )
            command.set_defaults(run_subcommand=module.run)
            module.add_arguments(command)
    return parser


def _dispatch(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.version:
        version = kvferry.__version__
        print(json.dumps({"version": version}) if args.json else f"kvferry {version}")
        return 0
    if not args.subcommand:
        parser.print_help(sys.stderr)
        return 2
    return int(args.run_subcommand(args))


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 for a failure or a misfit, and 2 for wrong usage."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    # What follows "bench" is another program's to parse, --help too.
    command = next((word for word in words if not word.startswith("-")), None)
    ours = words.index("bench") + 1 if command == "bench" else len(words)
    parser = _make_parser(command)
    args = parser.parse_args(words[:ours], argparse.Namespace(rest=words[ours:]))
    try:
        status = _dispatch(parser, args)
        sys.stdout.flush()
    except (CommandError, kvferry.Error) as error:
        if args.json:
            print(json.dumps({"error": str(error)}))
        print(f"kvferry: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
