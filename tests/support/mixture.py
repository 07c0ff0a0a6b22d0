"""Calls of fp8_experts, and what they are to return. Nothing here calls mirgemm."""

from dataclasses import dataclass, fields

import torch

from support import reference
from support.checks import assert_within, element_bounds
from support.data import BF16, E4M3, F32, block_of, normal, scales, short_name
from support.fused import Estimate, gated

STACKS = ("gate_up", "down")

_SHARED_OPTIONS = ("x_block", "act_quant", "act_pow2", "act_amax_limit")

ROW = {"w_scale": "row", "act_quant": "token"}
BLOCK = {"w_scale": (128, 128), "act_quant": "group"}
RECIPES = {
    "row": ROW,
    "block": BLOCK,
    "tensor": {"w_scale": "expert", "act_quant": "tensor"},
    "static": {"w_scale": "expert", "act_quant": "static"},
    "weight_only": {"w_scale": "row", "act_quant": "none"},
}


@dataclass(frozen=True)
class Block:
    """A block's sizes and types. Unless `all_routed`, some ids are -1 and some are E."""

    tokens: int = 37
    top_k: int = 3
    experts: int = 5
    hidden: int = 256
    width: int = 256
    dtype: torch.dtype = BF16
    w_scale: object = "row"
    act_quant: str = "token"
    gate: str = "halves"
    bias: torch.dtype | None = None
    all_routed: bool = False

    def __str__(self):
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return ", ".join(f"{name}={short_name(getattr(self, name))}" for name in changed)

    def call(self, device, **options):
        """fp8_experts' arguments by name. Gate and up have a spread of about 1."""
        choices, spare = (self.tokens, self.top_k), 0 if self.all_routed else 1
        spreads = torch.rand(self.tokens, 1, device=device) + 0.5
        call = {
            "x": (normal((self.tokens, self.hidden), F32, device) * spreads).to(self.dtype),
            "top_k_ids": torch.randint(-spare, self.experts + spare, choices, device=device),
            "top_k_weights": torch.rand(choices, device=device) + 0.5,
            "act_quant": self.act_quant,
            "gate": self.gate,
        }
        rows = self.width if self.gate == "none" else 2 * self.width
        for name, (n, k) in zip(
            STACKS, [(rows, self.hidden), (self.hidden, self.width)], strict=True
        ):
            shape = self.experts, n, k
            call[name] = normal(shape, E4M3, device, 16)
            call[f"{name}_scale"] = scales(
                shape, self.w_scale, device, around=max(k, 1) ** -0.5 / 20
            )
            call[f"{name}_block"] = block_of(self.w_scale)
            if self.bias is not None:
                call[f"{name}_bias"] = normal(shape[:2], self.bias, device, 0.5)
            if self.act_quant == "static":
                call[f"{name}_input_scale"] = scales(shape, "expert", device, around=0.1).flatten()
        return call | options


def experts_of(call):
    """Each choice's expert, or E for none."""
    ids, count, table = call["top_k_ids"].long(), len(call["down"]), call.get("expert_map")
    if table is not None:
        table = torch.cat([table, table.new_full((1,), -1)]).long()
        ids = table[ids.where((ids >= 0) & (ids < len(table)), -1)]
    return ids.where((ids >= 0) & (ids < count), count)


def _product(call, name, rows, offsets):
    """Takes and gives an Estimate. Errors of different terms are taken to be independent."""
    arguments = {option: call[option] for option in _SHARED_OPTIONS if option in call}
    arguments |= {"x": rows.exact, "w": call[name], "offsets": offsets}
    for theirs, suffix in ("w_scale", "scale"), ("w_block", "block"), ("x_scale", "input_scale"):
        arguments[theirs] = call.get(f"{name}_{suffix}")
    arguments["bias"] = call.get(f"{name}_bias")
    product = reference.fp8_grouped_mm(**reference.quantized_beforehand(arguments))

    error = rows.error
    if call.get("act_quant", "none") != "none":  # a last bit can move an FP8 value by a step
        error = error + rows.exact.abs() / 8 + rows.exact.abs().amax(1, keepdim=True) * 2**-12
    squares = reference.expert_weights(**arguments).square()
    passed_on = reference.fp8_grouped_mm(error.square(), squares, offsets).exact.sqrt()
    return Estimate(product.exact, element_bounds(product, BF16) + 4 * passed_on)


def _gated(call, rows):
    activation, layout = call.get("activation", "silu"), call.get("gate", "halves")
    if layout == "none":
        return gated(rows, None, None, activation)
    halves = (
        part.chunk(2, -1) if layout == "halves" else (part[:, ::2], part[:, 1::2]) for part in rows
    )
    gate, up = map(Estimate, *halves)
    limit, alpha = call.get("limit") or torch.inf, call.get("alpha", 1)
    gate = Estimate(alpha * gate.exact.clamp(max=limit), alpha * gate.error)
    up = Estimate(
        (up.exact.clamp(-limit, limit) + call.get("up_offset", 0)) / alpha, up.error / alpha
    )
    return gated(gate, up, None, activation)


def _rounded(values):
    """To a 16-bit type."""
    return Estimate(values.exact, values.error + values.exact.abs() * 2**-8 + 2**-24)


def estimate(call):
    """In float64, but for rounding each product's input to FP8. No size may be 0."""
    x, ids, count = call["x"], experts_of(call), len(call["down"])
    keys, order = ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(count, device=x.device), right=True)
    weights = call["top_k_weights"].flatten()[order, None].double()
    before, after = (weights, 1) if call.get("weights_on_input") else (1, weights)
    rows = _rounded(Estimate(x[order // ids.shape[1]].double() * before))
    hidden = _rounded(_gated(call, _product(call, "gate_up", rows, offsets)))
    exact, error = (
        torch.where(keys[:, None] < count, part * after, 0)[order.argsort()].view(*ids.shape, -1)
        for part in _product(call, "down", hidden, offsets)
    )
    return _rounded(Estimate(exact.sum(1), error.abs().sum(1)))


def assert_plausible(y, call):
    """Each element, by a bound that is loose but holds for any sizes and values."""
    x = call["x"]
    assert (y.shape, y.dtype, y.is_contiguous()) == (x.shape, x.dtype, True)
    if 0 in (*call["top_k_ids"].shape, *call["down"].shape):
        assert not y.any()
    else:
        assert_within(y, *estimate(call))


def assert_right(y, call):
    """For a Block's call. Each token is judged alone, or one with a wrong row could hide."""
    x, exact = call["x"], estimate(call).exact
    assert (y.shape, y.dtype, y.is_contiguous()) == (x.shape, x.dtype, True)
    each, norm = (0.03, 0.01) if call.get("act_quant", "none") == "none" else (0.13, 0.05)
    errors = (y.double() - exact).norm(dim=1, keepdim=True)
    assert_within(errors, torch.zeros_like(errors), each * exact.norm(dim=1, keepdim=True))
    assert errors.norm() <= norm * exact.norm()
