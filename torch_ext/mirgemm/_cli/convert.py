"""``mirgemm convert``: a float checkpoint becomes an FP8 one."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import get_args

from mirgemm._checkpoint.convert import convert
from mirgemm._checkpoint.hub import Source
from mirgemm._checkpoint.signals import exiting_on_signals
from mirgemm.nn._scheme import Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a transformers or diffusers model's folder or hub name")
    add("target", metavar="DST", type=Path, help="a new or empty folder")
    add("--recipe", choices=get_args(Recipe), default="row", help="default: row")
    for option, summary in (
        ("--skip", "layers to leave as floats, such as '*.layers.0.*'"),
        ("--include", "output heads, routers and gates to convert too, such as lm_head"),
    ):
        add(option, action="append", default=[], metavar="GLOB", help=f"{summary}; may be repeated")
    add("--subfolder", help="the model's place in SRC, such as a pipeline's transformer")
    add("--variant", help="a word in the names of its weight files, such as fp16")
    add("--revision", help="a branch, tag or commit on the hub")


def report(options: argparse.Namespace) -> str:
    with exiting_on_signals(), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        source = Source(options.source, options.revision, options.subfolder, options.variant)
        result = convert(source, options.target, options.recipe, options.skip, options.include)
    return f"{result}\nWrote {options.target}"


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"mirgemm convert: warning: {str(message).removeprefix('mirgemm: ')}", file=sys.stderr)
