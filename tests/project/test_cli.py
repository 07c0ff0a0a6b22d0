"""The `mirgemm` command."""

import re
import runpy
import sys

import pytest
import torch

import mirgemm
from mirgemm._cli import check, main
from support.cases import BLOCKS, Case
from support.data import BF16, E5M2, F16, F32
from support.tiled import MODES, TiledCase


@pytest.mark.parametrize(
    ("options", "fields", "keywords"),
    [
        ("", {}, {}),
        ("--w-stride 3424", {"w_layout": "padded"}, {}),
        ("--x-scale 1x128 --w-scale 128x128", BLOCKS, {}),
        ("--x-scale tensor --w-scale none", {"x_scale": "tensor", "w_scale": None}, {}),
        ("--x-dtype f16 --w-dtype e5m2", {"x": F16, "w": E5M2}, {"out_dtype": F16}),
        ("--out-dtype f32 --accum invariant", {"accum": "invariant"}, {"out_dtype": F32}),
        ("--act-quant token", {"x": BF16}, {"act_quant": "token"}),
        (
            "--act-quant group --x-scale 1x64",
            {"x": BF16},
            {"act_quant": "group", "x_block": (1, 64)},
        ),
        (
            "--act-quant static",
            {"x": BF16},
            {"act_quant": "static", "x_scale": torch.empty((), device="meta")},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_explain_prints_the_plan_of_the_call(capsys, options, fields, keywords):
    main(f"explain 300 1280 3420 --target h100 {options}".split())
    case = Case(300, 1280, 3420, **{"w_layout": "contiguous", "out": BF16} | fields)
    plan = mirgemm.explain(mirgemm.fp8_mm, **case.arguments("meta") | keywords, target="h100")
    assert capsys.readouterr().out == f"{plan}\n"


@pytest.mark.parametrize(("name", "mode"), [("f32", "fp32"), ("tf32", "tf32"), ("f16", "f16")])
def test_explain_plans_tiled_mm(capsys, name, mode):
    main(f"explain 300 1280 3420 --target h100 --tiled {name} --out-dtype bf16".split())
    dense = {"a_layout": "contiguous", "b_layout": "contiguous"}
    arguments = TiledCase(300, 1280, 3420, out=BF16, **dense, **MODES[mode]).arguments("meta")
    plan = mirgemm.explain(mirgemm.tiled_mm, **arguments, target="h100")
    assert capsys.readouterr().out == f"{plan}\n"


@pytest.mark.parametrize("sizes", ["0 8 8", "8 8 0", "1 1 1", "2147483647 2147483647 2147483647"])
@pytest.mark.parametrize(
    "target", ["", "--target h100", "--tiled bf16", "--tiled f16 --target h100"]
)
def test_explain_takes_any_size(capsys, sizes, target):
    main(f"explain {sizes} {target}".split())
    report = capsys.readouterr().out
    assert " on " in report
    assert not re.search(r" -\d", report), "a number overflowed"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: command"),
        ("plan", "invalid choice"),
        ("explain 1 2", "required: K"),
        ("explain 1 2 4k", "K: must be a whole number"),
        ("explain -1 2 3", "M: must be a whole number"),
        ("explain 1 2147483648 3", "N: must be a whole number below 2^31"),
        ("explain 1 2 3 --w-scale 0x128", "a block such as 128x128, got '0x128'"),
        ("explain 1 2 3 --w-scale block", "a block such as 128x128, got 'block'"),
        ("explain 1 2 3 --target tpu", "invalid choice"),
        ("explain 1 2 3 --x-dtype e4m3 --act-quant token", 'act_quant must be "none" for an FP8 x'),
        ("explain 1 2 3 --x-dtype bf16 --x-scale row", "x_scale must be None for a float x"),
        ("explain 1 2 3 --tiled f32 --act-quant token", "--act-quant is for fp8_mm"),
    ],
)
def test_bad_input_gets_a_message_and_a_status(capsys, command, message):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    output = capsys.readouterr()
    assert (stop.value.code, output.out) == (2, "")
    assert message in output.err


def test_info_names_the_versions_and_each_back_end(capsys, device):
    main(["info"])
    rows = {line[:11].strip(): line[11:] for line in capsys.readouterr().out.splitlines()}
    assert (rows["mirgemm"], rows["PyTorch"]) == (mirgemm.__version__, torch.__version__)
    assert ": cpu_" in rows["cpu"]
    if device == "cuda":
        has_sm90 = torch.cuda.get_device_capability(0) == (9, 0) and "9.0a" in rows["built for"]
        assert rows["cuda:0"].endswith("sm90 back end" if has_sm90 else "portable back end")


def test_check_finds_every_result_right(capsys, device):
    main(["check", "--device", device])
    report = capsys.readouterr().out
    assert report.endswith("All results are right.\n")
    assert "built for" in report
    timed = re.findall(r"^(\w+) \d+x\d+x\d+ +\S+  ok +[\d.]+ +[\d.]+  \w+$", report, re.MULTILINE)
    assert set(timed) == {"row", "block", "weight_only"}


@pytest.mark.parametrize("factor", [1.2, torch.nan])
def test_check_fails_if_a_result_is_wrong(capsys, monkeypatch, factor):
    monkeypatch.setattr(check, "fp8_experts", lambda *a, **k: mirgemm.fp8_experts(*a, **k) * factor)
    with pytest.raises(SystemExit) as stop:
        main(["check", "--device", "cpu"])
    assert stop.value.code == 1
    assert capsys.readouterr().out.endswith("6 results are WRONG.\n")


@pytest.mark.parametrize("name", ["meta", "cuda:99", "gpu"])
def test_check_refuses_other_devices(capsys, name):
    with pytest.raises(SystemExit) as stop:
        main(["check", "--device", name])
    assert stop.value.code == 2
    assert name in capsys.readouterr().err


def test_runs_as_a_module(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mirgemm", "info"])
    runpy.run_module("mirgemm", run_name="__main__")
    assert "built for" in capsys.readouterr().out
