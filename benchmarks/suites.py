"""The suites: which shapes, which contenders, and against what."""

from dataclasses import dataclass, replace

import torch

from benchmarks import conversions, experts, grouped, layers, peers, tiled
from benchmarks.contender import Contender
from benchmarks.operands import BF16, BLOCK, FLOAT32, GROUP, GROUP_M_MAJOR, ROW, TENSOR, Form
from benchmarks.products import Product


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
    # tiled_mm's cases, instead of shapes and rows. Each mode is a band.
    tiled_shapes: tuple[tiled.Shape, ...] = ()
    tiled_modes: tuple[str, ...] = tuple(tiled.MODES)
    grouped_shapes: tuple[grouped.Shape, ...] = ()  # fp8_grouped_mm's cases, likewise

    @property
    def case_count(self) -> int:
        fp8_cases = len(self.shapes) * len(self.rows) * max(len(self.grad_modes), 1)
        return fp8_cases + len(self.tiled_shapes) * len(self.tiled_modes) + len(self.grouped_shapes)

    def band(self, m: int) -> str:
        if m == 0:
            return "all"
        if self.band_per_m:
            return f"M={m}"
        if m <= 32:
            return "decode"
        return "mid" if m <= 512 else "prefill"


_LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_DEEPSEEK_V3 = ((2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048))
_DENSE_ROWS = (1, 16, 64, 256, 1024, 4096)

# Qwen2.5-7B's up and down projections, a fused QKV of Qwen3-30B-A3B, and that of Llama-3.1-70B,
# whole and as one of eight shards.
_OTHER_MODELS = ((18944, 3584), (3584, 18944), (5120, 2048), (10240, 8192), (1280, 8192))

_TOKEN = Product("token", BF16, ROW, act_quant="token", x_as_multiplied=ROW)
_BLOCK = Product("block", GROUP, BLOCK)
_WEIGHT_ONLY_BLOCK = Product("weight_only_block", BF16, BLOCK)
_AS_GIVEN = (
    Product("row", ROW, ROW),
    _BLOCK,
    Product("weight_only_row", BF16, ROW),
    _WEIGHT_ONLY_BLOCK,
)
_COMMON_PRODUCTS = (
    *_AS_GIVEN,
    _TOKEN,
    Product("group", BF16, BLOCK, act_quant="group", x_as_multiplied=GROUP),
)
_DENSE_PRODUCTS = (
    Product("tensor", TENSOR, TENSOR),
    *_COMMON_PRODUCTS,
    Product("block_m_major", GROUP_M_MAJOR, BLOCK),
    Product("row_fast", ROW, ROW, accum="fast"),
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
    ),
    Suite(
        "odd",
        shapes=((50257, 768), (3420, 1280), (1280, 3420), (576, 7168)),
        rows=_FEW_TO_MANY_ROWS,
        baselines=(peers.BF16, peers.PADDED_RULER),
        products=(_TOKEN,),
        others=(peers.RULER,),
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
    replace(_GROUPED, others=(grouped.TORCH_ROW,)),
    replace(_GROUPED, name="grouped_candidates", candidates="sm90_*"),
    _TILED,
    replace(_TILED, name="tiled_shapes", tiled_shapes=tiled.OTHER_SHAPES),
    replace(
        _TILED,
        name="tiled_candidates",
        tiled_shapes=tiled.CUBES + tiled.OTHER_SHAPES,
        candidates="sm90_*",
    ),
    Suite(
        "layers",
        shapes=((14336, 4096),),
        rows=(1, 2048),
        baselines=(layers.FLOAT,),
        others=layers.RECIPES,
        on_request=(layers.STOCK,),
        band_per_m=True,
    ),
    Suite(
        "experts",
        shapes=((768, 2048),),
        rows=(1, 64, 4096),
        baselines=(experts.FLOAT,),
        others=experts.RECIPES,
        on_request=experts.COMPILED,
        band_per_m=True,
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
        "sweep",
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
