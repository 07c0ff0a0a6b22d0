"""Random operands, in each form that a contender wants them, and their exact products."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import mirgemm
from mirgemm import _kernels

# A small weight would need thousands of copies, each with a call to capture and to replay.
_MOST_COPIES = 256


def _at_offset(values: Tensor, offset: int) -> Tensor:
    """A contiguous copy that starts ``offset`` elements into its memory."""
    return values.new_empty(offset + values.numel())[offset:].view_as(values).copy_(values)


@dataclass(frozen=True)
class Stored:
    """A matrix, or one for each expert, that stands for ``values × scale``."""

    values: Tensor
    scale: Tensor | None = None
    block: tuple[int, int] | None = None

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scale is None else self.scale.nbytes)

    def clone(self) -> "Stored":
        scale = None if self.scale is None else self.scale.clone()
        return Stored(_at_offset(self.values, int(self.values.storage_offset())), scale, self.block)

    def of_expert(self, expert: int) -> "Stored":
        scale = None if self.scale is None else self.scale[expert]
        return Stored(self.values[expert], scale, self.block)

    def exact(self) -> Tensor:
        """Decodes to float64 with PyTorch alone, so that a check does not rest on mirgemm."""
        values = self.values.float().double()
        if self.scale is None:
            return values
        scale = self.scale.float().double()
        if self.block is not None:
            for dim, size in enumerate(self.block):
                scale = scale.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
        return values.mul_(scale)


@dataclass(frozen=True)
class Form:
    """How to store a matrix. The default is e4m3 with a float32 scale for each row."""

    dtype: torch.dtype = torch.float8_e4m3fn
    per_tensor: bool = False
    block: tuple[int, int] | None = None
    scale_dtype: torch.dtype = torch.float32
    m_major: bool = False  # scales are stored column by column
    pad_to: tuple[int, int] = (1, 1)  # multiples of rows and columns
    offset: int = 0  # in elements, from an aligned address

    def store(self, matrix: Tensor) -> Stored:
        rows, cols = matrix.shape[-2:]
        matrix = F.pad(matrix, (0, -cols % self.pad_to[1], 0, -rows % self.pad_to[0]))
        if self.dtype != torch.float8_e4m3fn:
            return Stored(_at_offset(matrix.to(self.dtype), self.offset))
        pow2 = self.scale_dtype == torch.float8_e8m0fnu
        values, scale = mirgemm.quantize(matrix, self.block, per_tensor=self.per_tensor, pow2=pow2)
        if self.m_major:
            scale = scale.t().contiguous().t()
        return Stored(_at_offset(values, self.offset), scale.to(self.scale_dtype), self.block)


BF16 = Form(torch.bfloat16)
FLOAT32 = Form(torch.float32)
TENSOR = Form(per_tensor=True)
ROW = Form()
GROUP = Form(block=(1, 128))
GROUP_M_MAJOR = Form(block=(1, 128), m_major=True)
BLOCK = Form(block=(128, 128))


class Weights:
    """One random weight. Calls rotate through copies of it, so that none finds it in a cache."""

    def __init__(
        self, n: int, k: int, device: torch.device, rotation_bytes: int, experts: int | None = None
    ) -> None:
        shape = (n, k) if experts is None else (experts, n, k)
        self.source = torch.randn(shape, device=device, dtype=torch.bfloat16)
        self._rotation_bytes = rotation_bytes
        self._copies: dict[Form, list[Stored]] = {}

    @property
    def outgrows_cache(self) -> bool:
        """Whether the copies fill the rotation in every form. If not, the cache must be emptied."""
        return self.source.numel() * _MOST_COPIES >= self._rotation_bytes

    def copies(self, form: Form) -> list[Stored]:
        if form not in self._copies:
            first = form.store(self.source)
            count = min(-(-self._rotation_bytes // first.values.nbytes), _MOST_COPIES)
            self._copies[form] = [first, *(first.clone() for _ in range(count - 1))]
        return self._copies[form]


class Operands:
    """Random activations to go with a weight."""

    op: _kernels.Product = "fp8_mm"

    def __init__(self, m: int, weights: Weights) -> None:
        self.weights, self.device = weights, weights.source.device
        self._source = weights.source.new_empty(m, weights.source.shape[-1]).normal_()
        self._stored: dict[Form, Stored] = {}
        self._products: dict[tuple[Form, Form], Tensor] = {}

    def x(self, form: Form) -> Stored:
        if form not in self._stored:
            self._stored[form] = form.store(self._source)
        return self._stored[form]

    def arguments(self, x: Stored, w: Stored) -> tuple[Tensor | None, ...]:
        """The positional ones of ``op``."""
        return x.values, w.values, x.scale, w.scale

    def exact_product(self, x: Stored, w: Stored) -> Tensor:
        return x.exact() @ w.exact().t()

    def reference(self, x_form: Form, w_form: Form) -> Tensor:
        """The float64 product of the stored values. It is the same for either layout of scales."""
        key = replace(x_form, m_major=False), w_form
        if key not in self._products:
            x, w = self.x(x_form), self.weights.copies(w_form)[0]
            self._products[key] = self.exact_product(x, w)
        return self._products[key]

    def product_error(self, x_form: Form, w_form: Form, y: Tensor) -> float:
        return relative_error(y, self.reference(x_form, w_form))


def relative_error(result: Tensor, expected: Tensor) -> float:
    return float((result.double() - expected).norm() / expected.norm())
