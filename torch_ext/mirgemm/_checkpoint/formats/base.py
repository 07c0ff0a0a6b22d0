"""The terms in which every format is described."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mirgemm._ops import Block
from mirgemm.nn._scheme import ScaleForm, Scheme


@dataclass(frozen=True)
class Layout:
    """How one FP8 layer is stored, and how it is run."""

    form: ScaleForm
    scheme: Scheme
    # Whether the weight is [K, N], and its scale turned with it. Most formats do not say.
    transposed: bool | None = None
    # Whether a uint8 scale is an exponent, as in float8_e8m0fnu.
    byte_exponents: bool = False
    # A block that divides the scheme's, if the file repeats each scale over several of these.
    stored_block: Block | None = None

    def scale_shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        """Those in which the scale of an `[N, K]` weight may be stored. The first is its grid."""
        if self.form == "tensor":  # whose weight need not be a matrix
            return [(1, 1)]
        n, k = shape[-2:]
        block = self.stored_block or self.scheme.w_block
        rows, cols = (n, 1) if block is None else (-(-n // block[0]), -(-k // block[1]))
        grid = (cols, rows) if self.transposed else (rows, cols)
        # A row scale may be flat, and ModelOpt keeps the blocks' dimensions.
        shapes: list[tuple[int, ...]] = [
            grid,
            (rows,) if self.form == "row" else (grid[0], 1, grid[1], 1),
        ]
        # fbgemm turns the scale of only one of Llama 4's stacks. As both cannot be square, scales
        # that lie along K still fail on the other.
        is_turned_stack = self.transposed and len(shape) == 3
        return [*shapes, (rows, 1)] if is_turned_stack and self.form == "row" else shapes

    def decode(self, scale: Tensor) -> Tensor:
        is_exponent = self.byte_exponents and scale.dtype == torch.uint8
        return scale.view(torch.float8_e8m0fnu) if is_exponent else scale

    def arrange(self, grid: Tensor) -> Tensor:
        """From a stored grid to the one that `quantize` gives."""
        grid = grid.mT if self.transposed else grid
        if (block := self.scheme.w_block) and (part := self.stored_block):
            return grid[..., :: block[0] // part[0], :: block[1] // part[1]]
        return grid


@dataclass(frozen=True)
class Format:
    """One checkpoint's conventions. Names are the last parts of tensors' names."""

    title: str
    # From the name of an FP8 tensor. None if the format gives that tensor no meaning.
    layout_of: Callable[[str], Layout | None]
    scale_names: tuple[str, ...] = ("weight_scale",)
    input_scale_names: tuple[str, ...] = ("input_scale",)
    # Tensors that tell other engines something that makes no difference here.
    spare_names: tuple[str, ...] = ()
    weight_name: str = "weight"
    # Whether a static layer may have no input scale, and then takes float inputs.
    may_lack_input_scale: bool = False


UNSCALED = Layout("none", Scheme())
MX_GROUP = 32  # the values that share a scale in MXFP8


def layer_of(name: str) -> str | None:
    """The layer whose weight a tensor is, going by its name."""
    layer, _, attribute = name.rpartition(".")
    return layer if attribute == "weight" else None


def member(layer: str, attribute: str) -> str:
    return f"{layer}.{attribute}" if layer else attribute


def beside_stack(stack: str, attribute: str) -> str:
    """transformers' name for what a linear layer calls `attribute`, as `down_proj_scale_inv`."""
    return f"{stack}_{attribute.removeprefix('weight_')}"


def for_every_weight(layout: Layout) -> Callable[[str], Layout | None]:
    return lambda name: None if layer_of(name) is None else layout


def in_groups(scheme: Scheme, block: Block) -> Scheme:
    """Inputs get a scale for each block. It is left to its default where it can, as in a recipe."""
    is_default = scheme.w_block is not None and block == (1, scheme.w_block[1])
    return replace(scheme, act_quant="group", x_block=None if is_default else block)
