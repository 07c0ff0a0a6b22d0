"""A layer's product, on tensors that are passed in."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, check_dtype, check_same_device, fail
from mirgemm._fusing import install_passes
from mirgemm._torch_private import is_any_autocast_enabled, mark_constant
from mirgemm._training import Operand, Routes, TrainingRecipe, frozen, output_of, trained
from mirgemm.nn._scheme import Scheme


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    input_scale: Tensor | None,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    scheme: Scheme,
    training_recipe: TrainingRecipe | None = None,
) -> Tensor:
    x = autocast_input(x)
    if torch.compiler.is_compiling():
        install_passes()
    if training_recipe is None or not needs_only_grad_of(x, weight, input_scale, weight_scale):
        return scheme.multiply(x, weight, input_scale, weight_scale, bias)

    def run(rows: Tensor, bias: Tensor | None) -> Tensor:
        return scheme.multiply(rows, weight, input_scale, weight_scale, bias)

    stored = Operand(weight, weight_scale, scheme.w_block)
    return frozen(run, x, stored, bias, None, training_recipe)


def trained_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: TrainingRecipe
) -> Tensor:
    """``F.linear`` for a float weight, with all three products in FP8."""
    check_dtype("input", x.dtype, FLOAT_TYPES)
    check_same_device("input", x, "the weight", weight)
    # Operands are padded, after which the operators would miss a small mismatch.
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        fail(f"input must have shape [..., {weight.shape[1]}], got {list(x.shape)}")
    if hasattr(weight, "device_mesh"):
        from mirgemm.parallel._training import on_shards  # which needs torch.distributed

        return on_shards(lambda a, b: trained_linear(a, b, None, recipe), x, weight, bias)
    if torch.compiler.is_compiling():
        install_passes()
    return trained_product(autocast_input(x), weight, bias, None, recipe)


def trained_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routes: Routes | None,
    recipe: TrainingRecipe,
) -> Tensor:
    product = trained if is_trained(x, weight, bias) else output_of
    return product(x, weight, bias, routes or Routes(), recipe)


def is_trained(*operands: Tensor | None) -> bool:
    """An exported program would lose a function's backward pass. Its operators refuse one."""
    return needs_grad(*operands) and not is_exporting()


def refuse_fp8(name: str, x: Tensor) -> None:
    """A module's input comes with no scale."""
    if x.dtype in FP8_TYPES:
        check_dtype(name, x.dtype, FLOAT_TYPES)


def autocast_input(x: Tensor) -> Tensor:
    """What autocast would give ``nn.Linear``."""
    if not is_any_autocast_enabled():
        return x
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype in FLOAT_TYPES:
        return x.to(torch.get_autocast_dtype(device))
    return x


def needs_grad(*tensors: Tensor | None) -> bool:
    """In either direction. An exported program may be asked for one later."""
    given = [tensor for tensor in tensors if tensor is not None]
    if is_exporting() or (torch.is_grad_enabled() and any(t.requires_grad for t in given)):
        return True
    return not torch.compiler.is_compiling() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in given
    )


def needs_only_grad_of(x: Tensor, *fixed: Tensor | None) -> bool:
    """If a fixed tensor asks for one too, the operator must get the call, to refuse that."""
    return needs_grad(x) and not needs_grad(*fixed)


@mark_constant  # or PyTorch 2.11's Dynamo would take it to be True under torch.compile too
def is_exporting() -> bool:
    return torch.compiler.is_exporting()
