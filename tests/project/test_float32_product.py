"""The example that compares tiled_mm with torch.mm."""

import pytest
import torch

import float32_product


def test_prints_the_plan_and_both_products(device, monkeypatch, capsys):
    monkeypatch.setattr(float32_product, "DRAWS", 2)
    float32_product.main(["--device", device])
    output = capsys.readouterr().out
    assert f" on {device}" in output.splitlines()[0]
    assert " per SM" in output
    rows = [line.split() for line in output.splitlines()]
    errors = {row[0]: float(row[2]) for row in rows if row and row[0] in float32_product.PRODUCTS}
    assert 0 < errors["tiled_mm"] <= 2 * errors["torch.mm"] < 1e-3


def test_a_missing_gpu_is_named(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        float32_product.main(["--device", "cuda"])
    assert "finds no GPU" in capsys.readouterr().err
