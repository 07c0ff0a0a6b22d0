"""The derivatives of tiled_mm. Each is tiled_mm on transposed views, so they serve every order."""

from torch import Tensor

from mirgemm._autograd.kernel import Call, Derivative, TensorType
from mirgemm._ops import Precision, tiled_mm


def _product(call: Call, left: Tensor, right: Tensor, result: TensorType) -> Tensor:
    # A gradient has the dtype of the result. Only float32 holds both it and another one exactly.
    if left.dtype != right.dtype:
        left, right = left.float(), right.float()
    # A call with 16-bit operands ignores its precision, here too.
    precision: Precision = call["precision"] if result.dtype == left.dtype else "fp32"
    return tiled_mm(left, right, precision=precision, out_dtype=result.dtype)


def _gradient_of_a(call: Call, grad: Tensor, a: TensorType) -> Tensor:
    return _product(call, grad, call["b"].mT, a)


def _gradient_of_b(call: Call, grad: Tensor, b: TensorType) -> Tensor:
    a = call["a"]
    # Stacking the batches makes their sum part of the product, with no temporary for each.
    if len(b.shape) == 2:
        grad, a = grad.flatten(0, -2), a.flatten(0, -2)
    return _product(call, grad.mT, a.mT, b)


def _tangent_from_a(call: Call, tangent: Tensor, c: TensorType) -> Tensor:
    return _like_the_call(call, tangent.to(call["b"].dtype), call["b"])


def _tangent_from_b(call: Call, tangent: Tensor, c: TensorType) -> Tensor:
    return _like_the_call(call, call["a"], tangent.to(call["a"].dtype))


def _like_the_call(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return tiled_mm(a, b, precision=call["precision"], out_dtype=call["out_dtype"])


OF_PRODUCT = {
    "a": Derivative(backward=_gradient_of_a, forward=_tangent_from_a, reads=("b",)),
    "b": Derivative(backward=_gradient_of_b, forward=_tangent_from_b, reads=("a",)),
}
