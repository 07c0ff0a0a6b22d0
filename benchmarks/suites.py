"""The suites: which shapes, which contenders, and against what."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from benchmarks import (
    conversions,
    draws,
    experts,
    flux,
    generate,
    grouped,
    layers,
    peers,
    tiled,
    training,
)
from benchmarks.bars import Bar
from benchmarks.contender import Contender
from benchmarks.draws import Layer
from benchmarks.operands import BF16, BLOCK, FLOAT32, GROUP, GROUP_M_MAJOR, ROW, TENSOR, Form
from benchmarks.products import Product
from benchmarks.results import Case

Shape: TypeAlias = Layer | tiled.Shape | grouped.Shape


@dataclass(frozen=True)
class Suite:
    name: str
    shapes: tuple[tuple[int, int], ...]  # N, K
    rows: tuple[int, ...]  # M; 0 where there is only the N×K matrix
    baselines: tuple[Contender, ...]
    products: tuple[Product | tiled.TiledProduct, ...] = ()
    others: tuple[Contender, ...] = ()
    on_request: tuple[Contender, ...] = ()  # more others, which only --contender brings in
    device: str = "cuda"
    band_per_m: bool = False
    candidates: str | None = None  # a glob: each product is screened on every kernel that matches
    grad_modes: tuple[str, ...] = ()  # if any: the host's time is measured, under each of these
    is_wall_clock: bool = False  # whole calls are timed, with the host's part and its waits
    is_contended: bool = False  # another stream holds some SMs throughout each sample
    bars: tuple[Bar, ...] = ()
    # Instead of shapes and rows: fp8_mm's cases one by one; tiled_mm's, with a band for each mode;
    # or fp8_grouped_mm's.
    listed: tuple[Layer, ...] = ()
    tiled_shapes: tuple[tiled.Shape, ...] = ()
    grouped_shapes: tuple[grouped.Shape, ...] = ()
    # The command line's choice among the cases.
    only_bands: tuple[str, ...] = ()
    every: int = 1

    def cases(self) -> dict[Case, Shape]:
        """Those that share a weight follow each other."""
        wanted = [
            (replace(case, band=f"{case.band} {mode}", grad_mode=mode) if mode else case, shape)
            for case, shape in self._all_cases()
            if not self.only_bands or case.band in self.only_bands
            for mode in self.grad_modes or [None]
        ]
        return dict(wanted[:: self.every])

    def shape_of(self, case: Case) -> Shape:
        """Also for sizes that the command line gave in place of the suite's own."""
        if known := self.cases().get(case):
            return known
        if self.grouped_shapes:
            experts, *routing = (case.note or "").removeprefix("×").split()
            return grouped.Shape._make(
                [int(experts), case.m, case.n, case.k, *(routing or ["even"])]
            )
        return (tiled.Shape if self.tiled_shapes else Layer)(case.m, case.n, case.k)

    def _all_cases(self) -> Iterator[tuple[Case, Shape]]:
        for mode, shape in itertools.product(tiled.MODES, self.tiled_shapes):
            yield shape.case(self.name, mode), shape
        for routed in self.grouped_shapes:
            yield routed.case(self.name, self.band(routed.mean_rows)), routed
        grid = (Layer(m, n, k) for n, k in self.shapes for m in self.rows)
        for layer in (*grid, *self.listed):
            m, n, k, note = layer
            yield Case(self.name, self.band(m), m, n, k, note=note), layer

    def band(self, m: int) -> str:
        if m == 0:
            return "all"
        if self.band_per_m:
            return f"M={m}"
        if m <= 32:
            return "decode"
        return "mid" if m <= 512 else "prefill"


_LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_LLAMA_8B_UP = ((14336, 4096),)
_DEEPSEEK_V3 = ((2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048))
_DENSE_ROWS = (1, 16, 64, 256, 1024, 4096)

# Qwen2.5-7B's up and down projections, a fused QKV of Qwen3-30B-A3B, and that of Llama-3.1-70B,
# whole and as one of eight shards.
_OTHER_MODELS = ((18944, 3584), (3584, 18944), (5120, 2048), (10240, 8192), (1280, 8192))
# Phi-3-mini's fused QKV, Qwen2.5-14B's down projection and Gemma-3-27B's up projection.
_MORE_MODELS = ((9216, 3072), (5120, 13824), (21504, 5376))

_TOKEN = Product("token", BF16, ROW, act_quant="token", x_as_multiplied=ROW)
_GROUP = Product("group", BF16, BLOCK, act_quant="group", x_as_multiplied=GROUP)
_ROW = Product("row", ROW, ROW)
_BLOCK = Product("block", GROUP, BLOCK)
_WEIGHT_ONLY_ROW = Product("weight_only_row", BF16, ROW)
_WEIGHT_ONLY_BLOCK = Product("weight_only_block", BF16, BLOCK)
_AS_GIVEN = (_ROW, _BLOCK, _WEIGHT_ONLY_ROW, _WEIGHT_ONLY_BLOCK)
_COMMON_PRODUCTS = (*_AS_GIVEN, _TOKEN, _GROUP)
_DENSE_PRODUCTS = (
    Product("tensor", TENSOR, TENSOR),
    *_COMMON_PRODUCTS,
    Product("block_m_major", GROUP_M_MAJOR, BLOCK),
    Product("row_fast", ROW, ROW, accum="fast"),
)
_FP8_X_BAR = Bar(
    "worst case", ("tensor", "row", "row_fast", "block", "block_m_major"), "ruler", 0.92
)

_FINE_SHAPES = ((6144, 4096), (4096, 4096))
_FEW_TO_MANY_ROWS = (1, 16, 256, 4096)
_MX = Form(block=(1, 32), scale_dtype=torch.float8_e8m0fnu)
_FINE_WEIGHTS = {
    "128x64": Form(block=(128, 64)),
    "1x128": GROUP,
    "32x32": Form(block=(32, 32)),
    "mx": _MX,
}
_WEIGHT_ONLY_FINE = {
    name: Product(f"weight_only_{name}", BF16, w) for name, w in _FINE_WEIGHTS.items()
}
_FP8_FINE = tuple(
    Product(name, replace(w, block=(1, w.block[1])), w)
    for name, w in _FINE_WEIGHTS.items()
    if w.block
)


def _against(name: str, usual: Product, *unusual: Product) -> Suite:
    """Calls that should keep up with a more usual one."""
    return Suite(
        name, _FINE_SHAPES, _FEW_TO_MANY_ROWS, (usual.contender(),), unusual, band_per_m=True
    )


def _misaligned(product: Product) -> Suite:
    return _against(
        f"offset_{product.name}",
        product,
        replace(product, name="x_at_1", x=replace(product.x, offset=1)),
        replace(product, name="w_at_1", w=replace(product.w, offset=1)),
    )


def _invariant(product: Product) -> Suite:
    return Suite(
        f"invariant_{product.name}",
        shapes=_LLAMA_8B + _DEEPSEEK_V3,
        rows=_DENSE_ROWS,
        baselines=(product.contender(),),
        products=(replace(product, name="invariant", accum="invariant"),),
    )


def _model_bar(
    limit: float, band: str | None = None, recipes: tuple[str, ...] = ("row", "block")
) -> Bar:
    return Bar("worst case", recipes, "bf16", limit, only=band)


# The most microseconds for a block, and the most times as long as its two bare products.
_EXPERT_TIMES = [
    (experts.QWEN3_30B.layer(tokens), limit) for tokens, limit in ((1, 24), (64, 215), (4096, 500))
]
_EXPERT_OVERHEADS = [
    (model.layer(tokens), limit)
    for model in (experts.DEEPSEEK_V3, experts.MIXTRAL_8X7B)
    for tokens, limit in ((64, 1.1), (4096, 1.35))
]


def _expert_bars() -> Iterator[Bar]:
    for (m, n, k, _), limit in _EXPERT_TIMES:
        yield Bar("microseconds", ("row", "block"), "-", limit, only=f"{m}×{n}×{k}")
    for ((m, n, k, _), factor), recipe in itertools.product(_EXPERT_OVERHEADS, ("row", "block")):
        yield Bar("worst case", (recipe,), f"{recipe}_products", 1 / factor, only=f"{m}×{n}×{k}")


_TILED = Suite("tiled", (), (), (tiled.MATMUL,), (tiled.TiledProduct(),), tiled_shapes=tiled.CUBES)
_GROUPED = Suite(
    "grouped", (), (), (grouped.BF16,), _COMMON_PRODUCTS, grouped_shapes=grouped.SHAPES
)

_ALL = (
    Suite(
        "dense",
        shapes=_LLAMA_8B + _DEEPSEEK_V3,
        rows=_DENSE_ROWS,
        baselines=(peers.RULER, peers.BF16),
        products=_DENSE_PRODUCTS,
        others=peers.FP8,
        bars=(_FP8_X_BAR,),
    ),
    Suite(
        "other",
        shapes=_OTHER_MODELS + _MORE_MODELS,
        rows=(3, 24, 100, 300, 777, 3000),
        baselines=(peers.RULER, peers.BF16),
        products=_DENSE_PRODUCTS,
        on_request=peers.FP8,
        bars=(
            Bar("geometric mean", ("row",), "ruler", 1.04, only="prefill"),
            Bar("geometric mean", ("block",), "ruler", 0.99, only="prefill"),
            Bar("geometric mean", ("block_m_major",), "ruler", 0.99, only="prefill"),
            _FP8_X_BAR,
        ),
    ),
    Suite(
        "sweep",
        shapes=(),
        rows=(),
        listed=draws.draw(200, seed=0),
        baselines=(peers.BF16,),
        products=(_TOKEN, _GROUP, _WEIGHT_ONLY_ROW, _WEIGHT_ONLY_BLOCK),
        bars=(
            Bar("geometric mean", ("token",), "bf16", 1.40),
            Bar("geometric mean", ("group",), "bf16", 1.33),
            Bar("share slower", ("token",), "bf16", 0.08),
            Bar("share slower", ("group",), "bf16", 0.08),
            Bar("worst case", ("token", "group"), "bf16", 0.80),
            Bar("worst case", ("weight_only_row", "weight_only_block"), "bf16", 0.80),
        ),
    ),
    Suite(
        "contended",
        shapes=(),
        rows=(),
        listed=(Layer(4096, 4096, 4096), Layer(4096, 28672, 4096), Layer(8192, 7168, 2048)),
        baselines=(peers.RULER,),
        products=(_ROW, _BLOCK),
        is_contended=True,
        bars=(Bar("worst case", ("row", "block"), "ruler", 0.95),),
    ),
    Suite(
        "odd",
        shapes=((50257, 768), (3420, 1280), (1280, 3420), (576, 7168)),
        rows=_FEW_TO_MANY_ROWS,
        baselines=(peers.BF16, peers.PADDED_RULER),
        products=(_TOKEN,),
        others=(peers.RULER,),
        bars=(Bar("worst case", ("token",), "bf16", 0.95),),
    ),
    Suite(
        "fine",
        shapes=_FINE_SHAPES,
        rows=_FEW_TO_MANY_ROWS,
        baselines=(peers.BF16, peers.RULER),
        products=(_WEIGHT_ONLY_FINE["32x32"], _WEIGHT_ONLY_FINE["mx"]),
    ),
    _against("blocks", _BLOCK, *_FP8_FINE),
    _against("blocks_weight_only", _WEIGHT_ONLY_BLOCK, *_WEIGHT_ONLY_FINE.values()),
    *map(_misaligned, _AS_GIVEN),
    *map(_invariant, _COMMON_PRODUCTS),
    Suite(
        "quantize",
        shapes=((8192, 8192),),
        rows=(0,),
        baselines=(conversions.COPY,),
        others=(
            conversions.quantize("row", ROW),
            conversions.quantize("1x128", GROUP),
            conversions.quantize("128x128", BLOCK),
            conversions.quantize("tensor", TENSOR),
            conversions.dequantize("dequantize_row", ROW),
            conversions.dequantize("dequantize_128x128", BLOCK),
        ),
    ),
    replace(
        _GROUPED,
        others=(grouped.TORCH_ROW,),
        bars=(
            Bar("geometric mean", ("row",), "bf16", 2.05),
            Bar("geometric mean", ("block",), "bf16", 2.05),
            Bar("worst case", ("row", "block"), "bf16", 1.75),
        ),
    ),
    replace(
        _GROUPED,
        name="skewed",
        grouped_shapes=grouped.SKEWED_SHAPES,
        products=(_ROW, _BLOCK, _TOKEN, _GROUP),
        bars=(
            Bar("worst case", ("row", "block"), "bf16", 1.0),
            Bar("worst case", ("token", "group"), "bf16", 1.0),
        ),
    ),
    replace(_GROUPED, name="grouped_candidates", candidates="sm90_*"),
    replace(
        _TILED,
        bars=(
            Bar("geometric mean", ("tiled_mm",), "matmul", 2.0, only="fp32"),
            Bar("worst case", ("tiled_mm",), "matmul", 1.5, only="512×512×512 fp32"),
            Bar("geometric mean", ("tiled_mm",), "matmul", 0.95, only="tf32"),
            Bar("geometric mean", ("tiled_mm",), "matmul", 0.95, only="bf16"),
        ),
    ),
    replace(
        _TILED,
        name="tiled_shapes",
        tiled_shapes=tiled.OTHER_SHAPES,
        bars=(Bar("worst case", ("tiled_mm",), "matmul", 0.95, only="256×256×32768 bf16"),),
    ),
    replace(
        _TILED,
        name="tiled_candidates",
        tiled_shapes=tiled.CUBES + tiled.OTHER_SHAPES,
        candidates="sm90_*",
    ),
    Suite(
        "layers",
        shapes=_LLAMA_8B_UP,
        rows=(1, 32, 256, 2048),
        baselines=(layers.FLOAT,),
        others=layers.RECIPES,
        on_request=(layers.STOCK,),
        band_per_m=True,
        bars=(
            _model_bar(2.05, "M=1"),
            _model_bar(1.95, "M=32"),
            _model_bar(1.75, "M=256", ("row",)),
            _model_bar(1.65, "M=256", ("block",)),
            _model_bar(1.80, "M=2048"),
        ),
    ),
    Suite(
        "layers_eager",
        shapes=_LLAMA_8B_UP,
        rows=(2048,),
        baselines=(layers.EAGER_FLOAT,),
        others=layers.EAGER_RECIPES,
        band_per_m=True,
        bars=(_model_bar(1.50),),
    ),
    Suite(
        "generate",
        shapes=_LLAMA_8B_UP,
        rows=(1, 16),
        baselines=(generate.FLOAT,),
        others=generate.RECIPES,
        band_per_m=True,
        is_wall_clock=True,
        bars=(_model_bar(1.15),),
    ),
    Suite(
        "generate_moe",
        shapes=((experts.QWEN3_30B.intermediate, experts.QWEN3_30B.hidden),),
        rows=(1, 16),
        baselines=(generate.MOE_FLOAT,),
        others=generate.MOE_RECIPES,
        band_per_m=True,
        is_wall_clock=True,
        bars=(_model_bar(1.2),),
    ),
    Suite(
        "flux",
        shapes=((12288, 3072),),
        rows=(4096,),
        baselines=(flux.FLOAT,),
        others=flux.RECIPES,
        band_per_m=True,
        bars=(_model_bar(1.75),),  # within 3% of Llama's
    ),
    Suite(
        "experts",
        shapes=(),
        rows=(),
        listed=tuple(layer for layer, _ in (*_EXPERT_TIMES, *_EXPERT_OVERHEADS)),
        baselines=(experts.FLOAT,),
        others=experts.RECIPES + experts.PRODUCTS,
        on_request=experts.COMPILED,
        bars=tuple(_expert_bars()),
        band_per_m=True,
    ),
    Suite(
        "training",
        shapes=_LLAMA_8B_UP,
        rows=(8192,),
        baselines=(training.FLOAT,),
        others=training.RECIPES + training.TORCHAO,
        bars=(
            _model_bar(1.45, recipes=("tensor",)),
            _model_bar(1.40, recipes=("row",)),
            _model_bar(1.35, recipes=("block",)),
        ),
    ),
    Suite(
        "training_experts",
        shapes=((experts.QWEN3_30B.intermediate, experts.QWEN3_30B.hidden),),
        rows=(8192,),
        baselines=(training.EXPERTS_FLOAT,),
        others=training.EXPERTS_RECIPES,
        bars=(_model_bar(1.35),),
    ),
    Suite(
        "adapters",
        shapes=_LLAMA_8B_UP,
        rows=(4096,),
        baselines=(training.FROZEN_FLOAT,),
        others=training.FROZEN_RECIPES,
        bars=(_model_bar(1.15), _model_bar(1.40, recipes=("row_fp8_grad", "block_fp8_grad"))),
    ),
    Suite(
        "portable",
        shapes=((4096, 4096),),
        rows=(1, 16, 4096),
        baselines=(peers.BF16,),
        products=(
            Product("row", ROW, ROW, kernels="portable_*"),
            Product("weight_only_row", BF16, ROW, kernels="portable_*"),
        ),
        band_per_m=True,
    ),
    # The paths of GPUs that have no tuned kernel, against the PyTorch calls that they wrap.
    Suite(
        "handover",
        shapes=((4096, 4096),),
        rows=(4096,),
        baselines=(peers.RULER, peers.TORCH_ROW, peers.BF16),
        products=(
            Product("tensor", TENSOR, TENSOR, kernels="torch_scaled_mm"),
            Product("row", ROW, ROW, kernels="torch_scaled_mm"),
            Product("block", GROUP, BLOCK, kernels="torch_linear"),
            Product("weight_only_row", BF16, ROW, kernels="torch_linear"),
            Product("weight_only_block", BF16, BLOCK, kernels="torch_linear"),
        ),
        bars=(
            Bar("worst case", ("tensor",), "ruler", 0.95),
            Bar("worst case", ("row",), "torch_row", 0.95),
            Bar("worst case", ("block", "weight_only_row", "weight_only_block"), "bf16", 0.85),
        ),
        band_per_m=True,
    ),
    Suite(
        "cpu",
        shapes=((4096, 4096),),
        rows=(1, 16, 512),
        baselines=(peers.FLOAT32,),
        products=(
            Product("weight_only_float32", FLOAT32, ROW),
            Product("weight_only_bf16", BF16, ROW),
            Product("block", GROUP, BLOCK),
        ),
        device="cpu",
        band_per_m=True,
    ),
    Suite(
        "candidates",
        shapes=_LLAMA_8B + _DEEPSEEK_V3,
        rows=_DENSE_ROWS,
        baselines=(peers.RULER,),
        products=_DENSE_PRODUCTS,
        candidates="sm90_*",
    ),
    Suite(
        "planner",
        shapes=_OTHER_MODELS,
        rows=(3, 24, 100, 300, 777),
        baselines=(peers.RULER,),
        products=_COMMON_PRODUCTS,
        candidates="*",
    ),
    Suite(
        "host",
        shapes=((4096, 4096),),
        rows=(1, 16),
        baselines=(peers.BF16,),
        products=_COMMON_PRODUCTS,
        band_per_m=True,
        # A weight is stored when first used, so in this order it is no inference tensor, as in a
        # model that was loaded beforehand.
        grad_modes=("no_grad", "inference_mode"),
    ),
)

SUITES = {suite.name: suite for suite in _ALL}
