"""The ``mirgemm`` command."""

import argparse
from collections.abc import Sequence

from mirgemm._cli import check, convert, explain, info


def main(argv: Sequence[str] | None = None) -> None:
    """Prints one subcommand's report. Bad input exits with a message and status 2."""
    parser = argparse.ArgumentParser(
        prog="mirgemm", description="FP8 matrix products for PyTorch.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    explain.add_arguments(
        add_command("explain", "say what a product would run for a size, and why")
    )
    convert.add_arguments(add_command("convert", "quantize a float checkpoint into a new folder"))
    check.add_arguments(add_command("check", "test and time this machine's GPU"))
    add_command("info", "show versions, built architectures and each device's back end")

    options = parser.parse_args(argv)
    try:
        match options.command:
            case "check":
                if not check.run(options):
                    parser.exit(1)
            case "convert":
                print(convert.report(options))
            case "explain":
                print(explain.report(options))
            case "info":
                print(info.report())
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        message = str(error).removeprefix("mirgemm: ")
        parser.exit(2, f"mirgemm {options.command}: error: {message}\n")
