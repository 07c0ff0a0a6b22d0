"""The examples, signatures, commands, links and plots of the README and the docs."""

import inspect
import json
import re
import shlex
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist

import mirgemm
from benchmarks import headline
from mirgemm._cli import main
from support.cases import Case
from support.hub import serve
from support.language_models import llama

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)
_SIGNATURE = re.compile(r"^([\w.]+)\(([^<]*?)\)(?: -> .*)?$", re.MULTILINE)

# What an example says, and what it has to say here.
ONE_PROCESS = {"torch.cuda.device_count()": "1"}
ON_DEVICE = {"cuda": {}, "cpu": {'"cuda"': '"cpu"', '"portable_*"': '"cpu_*"'}}


class Block(NamedTuple):
    page: str
    language: str
    text: str
    follows_a_block: bool

    @property
    def is_signature(self):
        return re.match(r"\w*", self.text)[0] in mirgemm.__all__

    @property
    def is_example(self):
        return self.language == "python" and not self.is_signature

    @property
    def is_output(self):
        """It stands right after its example, or is one of a plan's reasons."""
        return not self.language and (self.follows_a_block or self.text.startswith("- "))


BLOCKS = [
    Block(name, *found.groups(), found.string[: found.start()].endswith("```\n\n"))
    for name, page in PAGES.items()
    for found in _BLOCK.finditer(page.read_text())
]
COMMANDS = [line for block in BLOCKS if block.language == "sh" for line in block.text.splitlines()]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder. Its small model also stands in for each one on the hub."""
    llama().save_pretrained(model := tmp_path / "my-model")
    serve(monkeypatch, model, tmp_path / "0123abcd")
    monkeypatch.chdir(tmp_path)
    # transformers has its own way to the hub, but first looks for a folder of the model's name.
    (tmp_path / "HuggingFaceTB").mkdir()
    (tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct").symlink_to(model)


@contextmanager
def process_group(device):
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def words(text):
    return " ".join(text.split())


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", sorted({block.page for block in BLOCKS if block.is_example}))
def test_examples_run_in_their_order_and_print_what_is_shown(page, device, capsys):
    # An example about something else may take the operands of a product as given.
    names = {"torch": torch, "mirgemm": mirgemm, **Case(4, 32, 128).arguments(device)}
    blocks = [block for block in BLOCKS if block.page == page]
    for code in (block.text for block in blocks if block.is_example):
        for old, new in (ONE_PROCESS | ON_DEVICE[device]).items():
            code = code.replace(old, new)
        with process_group(device) if "init_device_mesh" in code else nullcontext():
            exec(compile(code, page, "exec"), names)
    printed = words(capsys.readouterr().out)
    for shown in (block.text for block in blocks if block.is_output):
        assert words(shown) in printed


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        pytest.param(*found, id=found[0])
        for block in BLOCKS
        if block.is_signature
        for found in _SIGNATURE.findall(block.text)
    ],
)
def test_signatures_are_the_real_ones(name, parameters):
    def outline(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert outline(eval(f"lambda {words(parameters)}: None")) == outline(attrgetter(name)(mirgemm))


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("command", [line for line in COMMANDS if line.startswith("mirgemm ")])
def test_commands_run(command, capsys):
    main(shlex.split(command, comments=True)[1:])
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES)
def test_make_has_each_target_that_is_named(page):
    text = PAGES[page].read_text()
    named = re.findall(r"(?:`|^(?:\w+=\S+ )*)make ([a-z-]+)(?=`| +[#A-Z]|$)", text, re.MULTILINE)
    targets = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    assert set(named) <= set(targets.split())


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    ("name", "read"),
    [("speed.svg", headline.product_speeds), ("models.svg", headline.model_speeds)],
)
def test_the_plots_show_the_figures_of_the_tables(name, read, tmp_path):
    panels = read()
    headline.draw_all(tmp_path)
    for folder in (ROOT / "docs", tmp_path):
        plot = ElementTree.parse(folder / name)
        assert json.loads(plot.findtext(".//{*}description")) == panels
        labels = {text.text for text in plot.iterfind(".//{*}text")}
        assert labels >= {f"{speed:.2f}" for bars in panels.values() for speed in bars.values()}
