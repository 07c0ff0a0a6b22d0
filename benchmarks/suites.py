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
_COMMON_PRODUCTS = (
    Product("row", ROW, ROW),
    Product("block", GROUP, BLOCK),
    Product("weight_only_row", BF16, ROW),
    Product("weight_only_block", BF16, BLOCK),
    _TOKEN,
    Product("group", BF16, BLOCK, act_quant="group", x_as_multiplied=GROUP),
)
_DENSE_PRODUCTS = (
    Product("tensor", TENSOR, TENSOR),
    *_COMMON_PRODUCTS,
    Product("block_m_major", GROUP_M_MAJOR, BLOCK),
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
        rows=(1, 16, 256, 4096),
        baselines=(peers.BF16, peers.PADDED_RULER),
        products=(_TOKEN,),
        others=(peers.RULER,),
    ),
    Suite(
        "fine",
        shapes=((6144, 4096), (4096, 4096)),
        rows=(1, 16, 256, 4096),
        baselines=(peers.BF16, peers.RULER),
        products=(
            Product("weight_only_32x32", BF16, Form(block=(32, 32))),
            Product("weight_only_mx", BF16, Form(block=(1, 32), scale_dtype=torch.float8_e8m0fnu)),
        ),
    ),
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
