"""The folders of csrc/ include each other one way only."""

import re
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"

# A folder may include those on the lines below its own.
LAYERS = [
    {"ops"},
    {"explain"},
    {"plan"},
    {"sm90", "portable", "handover", "cpu"},
    {"experts"},
    {"quantize"},
    {"epilogue"},
    {"cuda"},
    {"config"},
    {"ptx"},
    {"core"},
]
DEPTH = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer}
PARTS = ("scheduler", "producer", "mainloop", "epilogue")


def includes_in(folder):
    for source in sorted((CSRC / folder).rglob("*.*")):
        for header in re.findall(r'^#include ["<](.+)[">]', source.read_text(), re.MULTILINE):
            yield str(source.relative_to(CSRC)), header


def test_every_folder_has_a_layer():
    assert {path.name for path in CSRC.iterdir() if path.is_dir()} == set(DEPTH)


@pytest.mark.parametrize("folder", sorted(DEPTH))
def test_a_folder_includes_only_those_below_it(folder):
    for source, header in includes_in(folder):
        other = header.partition("/")[0]
        if (CSRC / header).exists() and other != folder:
            assert DEPTH[other] > DEPTH[folder], f"{source} includes {header}"
        assert folder == "ops" or other != "torch", f"{source} includes PyTorch"


@pytest.mark.parametrize("part", PARTS)
def test_the_parts_of_a_hopper_kernel_do_not_include_each_other(part):
    others = tuple(f"sm90/{other}/" for other in PARTS if other != part)
    found = {header for _, header in includes_in(f"sm90/{part}") if header.startswith(others)}
    assert found <= {"sm90/producer/stage_reader.cuh"}  # a mainloop's view of any producer
