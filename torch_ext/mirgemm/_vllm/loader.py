"""Takes in one of a layer's weights, with its scales, from the parts that a checkpoint holds.

vLLM knows where each part goes and which shard of it is this rank's, but it misplaces scales whose
blocks do not line up with those. So the scales wait here until all parts are in. Each is then
repeated to a row for each row of its weight, and vLLM places it just as it did that weight.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import envs

from mirgemm import WeightFormat

_DUMMY_SCALE = 2.0**-14  # keeps the products of random codes within float16's range


class Scales(NamedTuple):
    """The arguments of a product, other than its operands."""

    x_scale: Tensor | None
    w_scale: Tensor | None
    keywords: dict[str, Any]


@dataclass
class _Part:
    shape: tuple[int, ...] | None = None
    scale: Tensor | None = None
    input_scale: Tensor | None = None


class WeightLoader:
    """Creates a layer's FP8 parameter, and one that stands ready for each other stored name.

    Args:
        title: Names the weight in messages.
        shape: That of this rank's merged weight.
        k_shards: The ranks that share its K.
        place: Has vLLM copy this rank's shard of a part, given by its key, into a parameter.
    """

    def __init__(
        self,
        format: WeightFormat,
        title: str,
        shape: tuple[int, ...],
        k_shards: int,
        place: Callable[[nn.Parameter, Tensor, Any], object],
        *,
        is_dummy: bool,
    ) -> None:
        self._format, self._title, self._place, self._is_dummy = format, title, place, is_dummy
        self._shape, self._k_shards = shape, k_shards
        self._shard_k = shape[-1] if k_shards > 1 else None
        self._parts: dict[Hashable, _Part] | None = {}
        self._receivers: list[str] = []

    def attach(
        self,
        layer: nn.Module,
        name: str,
        rename: Callable[[str], str],
        adapt: Callable[[Callable[[Hashable, Tensor], None]], Callable[..., object]],
    ) -> None:
        """Registers the weight as `name`.

        Args:
            rename: From the last part of a stored tensor's name to the parameter that vLLM seeks.
            adapt: Makes a `weight_loader` for vLLM of a function of a part's key and its tensor.
        """
        format = self._format
        self._layer, self._name = layer, name
        layer.register_parameter(name, _placeable(torch.empty(self._shape, dtype=format.dtype)))
        takers: Mapping[str | None, Callable[[Hashable, Tensor], None]] = {
            **dict.fromkeys(format.unused_names, lambda key, tensor: None),
            format.weight_name: self._take_weight,
            format.scale_name: self._take_scale,
            format.input_scale_name: self._take_input_scale,
        }
        for stored in filter(None, takers):
            if (target := rename(stored)) != name:
                empty = torch.empty(0, dtype=torch.float32)  # or vLLM warns that it rounds a scale
                layer.register_parameter(target, nn.Parameter(empty, requires_grad=False))
                self._receivers.append(target)
            vars(layer.get_parameter(target))["weight_loader"] = adapt(takers[stored])
        if format.scale_name and format.scale_form != "tensor":
            # By these, a model that reorders or transposes a weight does the same to its scale.
            form = "block" if format.block else "channel"
            vars(layer.get_parameter(rename(format.scale_name))).update(
                output_dim=0, quant_method=form
            )

    def finish(self) -> Scales:
        """Checks that every part has come, and removes the parameters that stood ready."""
        format, parts = self._format, self._open_parts()
        self._parts = None
        for name in self._receivers:
            delattr(self._layer, name)
        with self._named_errors(), torch.device("cpu"):
            rows = self._dummy_rows() if self._is_dummy else self._merged(parts, self._scale_rows)
            w_scale, keywords = format.compact_scale(rows, self._shard_k)
            x_scale = None
            if format.input_scale_name:
                # The parts share one input. The largest scale clips the range of none.
                x_scale = self._merged(parts, self._input_scale_rows).amax((-2, -1))
        accum = "invariant" if envs.VLLM_BATCH_INVARIANT else "precise"
        return Scales(self._placed(x_scale), self._placed(w_scale), {**keywords, "accum": accum})

    @property
    def _weight(self) -> nn.Parameter:
        """Looked up each time, as vLLM may replace a parameter before it loads it."""
        return self._layer.get_parameter(self._name)

    def _take_weight(self, key: Hashable, weight: Tensor) -> None:
        format, part = self._format, self._part(key)
        with self._named_errors():
            if format.recipe:
                # The whole part, so that its bits do not depend on the number of ranks.
                weight, scale = format.quantize(weight.to(self._weight.device))
                part.scale = scale.cpu()
            elif weight.dtype != format.dtype:
                raise RuntimeError(f"its weight must be {format.dtype}, got {weight.dtype}")
        part.shape = tuple(weight.shape)
        self._place(self._weight, weight, key)

    def _take_scale(self, key: Hashable, scale: Tensor) -> None:
        self._part(key).scale = scale.to("cpu", copy=True)  # some loaders reuse their buffers

    def _take_input_scale(self, key: Hashable, scale: Tensor) -> None:
        self._part(key).input_scale = scale.to("cpu", copy=True)

    def _part(self, key: Hashable) -> _Part:
        return self._open_parts().setdefault(key, _Part())

    def _open_parts(self) -> dict[Hashable, _Part]:
        if self._parts is None:
            raise RuntimeError(f"mirgemm: {self._title} cannot be reloaded: restart the engine")
        return self._parts

    def _merged(
        self, parts: Mapping[Hashable, _Part], rows_of: Callable[[_Part, tuple[int, ...]], Tensor]
    ) -> Tensor:
        merged = None
        for key, part in parts.items():
            if part.shape is None:
                raise RuntimeError("a scale came without its weight")
            rows = rows_of(part, part.shape)
            if merged is None:
                shape = *self._shape[:-1], rows.shape[-1] // self._k_shards
                merged = _placeable(torch.full(shape, torch.nan, dtype=torch.float32))
            self._place(merged, rows, key)
        if merged is None or merged.isnan().any():
            raise RuntimeError("not all of its weight was loaded")
        return merged.data

    def _scale_rows(self, part: _Part, shape: tuple[int, ...]) -> Tensor:
        return self._format.expand_scale(part.scale, shape, self._shard_k)

    def _input_scale_rows(self, part: _Part, shape: tuple[int, ...]) -> Tensor:
        if part.input_scale is None or not part.input_scale.is_floating_point():
            raise RuntimeError("its input scale is missing, or is not a float")
        return part.input_scale.float().reshape(()).expand(shape[0], self._k_shards)

    def _dummy_rows(self) -> Tensor:
        _, scale = self._format.quantize(torch.ones(1, k := self._shape[-1] * self._k_shards))
        columns = self._format.expand_scale(scale, (1, k), self._shard_k).shape[-1]
        shape = *self._shape[:-1], columns // self._k_shards
        return torch.full(shape, _DUMMY_SCALE, dtype=torch.float32)

    def _placed(self, scale: Tensor | None) -> nn.Parameter | None:
        return None if scale is None else nn.Parameter(scale.to(self._weight.device), False)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = str(error).removeprefix("mirgemm: ")
            raise RuntimeError(f"mirgemm: {self._title} cannot be served: {reason}") from error


def _placeable(tensor: Tensor) -> nn.Parameter:
    """vLLM's loaders shard a parameter along the dimensions that it names."""
    parameter = nn.Parameter(tensor, requires_grad=False)
    vars(parameter).update(output_dim=0, input_dim=1)
    return parameter
