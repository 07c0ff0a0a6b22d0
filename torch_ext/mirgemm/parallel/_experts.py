"""Expert parallelism. Each rank runs its own experts on all tokens, and the ranks' sums are added.

Sending each token only to its experts' ranks would move fewer bytes, but the host would have to
wait for the routing to know how many.
"""

from functools import partial

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.distributed.tensor.parallel import ParallelStyle

from mirgemm.nn import Fp8Experts
from mirgemm.nn._functional import autocast_input
from mirgemm.nn._stack import Stack
from mirgemm.parallel._sharding import local, shard_experts


class Fp8ExpertParallel(ParallelStyle):
    """Gives each rank a run of an ``Fp8Experts``' experts.

    Args:
        input_layouts: Of the tokens, their top-k indices and their weights: ``Replicate()`` by
            default, or ``Shard(0)`` if each rank has as many tokens of its own.
        output_layouts: Of the result. By default, that of the inputs.
        use_local_output: Whether to return a plain tensor, and not a DTensor.
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__()
        self.input_layouts = (input_layouts or Replicate(),)
        self.output_layouts = (output_layouts or self.input_layouts[0],)
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, Fp8Experts):
            raise TypeError(
                f"mirgemm: Fp8ExpertParallel takes an Fp8Experts, got {type(module).__name__}"
            )
        first = shard_experts(module, device_mesh, self.src_data_rank)
        vars(module)["forward"] = partial(self._forward, module, device_mesh, first)
        return module

    def _forward(
        self,
        module: Fp8Experts,
        mesh: DeviceMesh,
        first_expert: int,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        def whole(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, DTensor):
                tensor = DTensor.from_local(tensor, mesh, self.input_layouts)
            # Each rank's experts give one term of the gradient.
            return tensor.redistribute(placements=[Replicate()]).to_local(
                grad_placements=[Partial()]
            )

        # Rows in runs get their experts before they are gathered, as each rank has its own runs.
        routing = module._routing(local(hidden_states), local(top_k_index), local(top_k_weights))
        if top_k_index is not None and top_k_weights is not None:
            routing = top_k_index, top_k_weights  # as any DTensors have their own layouts
        x, index, weights = map(whole, (autocast_input(hidden_states), *routing))
        stacks = (_own_part(module._stack(name)) for name in module._WEIGHTS)
        term = module._mixture().of_fp8(x, index - first_expert, weights, *stacks)
        y = DTensor.from_local(term, mesh, [Partial()]).redistribute(placements=self.output_layouts)
        return y.to_local() if self.use_local_output else y


def _own_part(stack: Stack) -> Stack:
    return stack._replace(
        weight=local(stack.weight),
        scale=local(stack.scale),
        input_scale=local(stack.input_scale),
        bias=local(stack.bias),
    )
