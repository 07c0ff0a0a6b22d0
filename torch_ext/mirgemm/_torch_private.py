"""Every private name of PyTorch's that mirgemm uses, each with the reason why no public one serves.

Any release of PyTorch may move these. A name that results depend on then fails the import. One
that only saves time leaves the package working, and fails tests/ops/test_torch_private.py or
tests/ops/test_shortcut.py.
"""

import dataclasses
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules import module as modules

_Function = TypeVar("_Function", bound=Callable[..., object])


# Operators

# torch.ops gives objects of this class, but does not export it.
Operator: TypeAlias = "torch._ops.OpOverload[..., Any]"

# dir() of a namespace in torch.ops shows only the operators that have been looked up.
operator_names = torch._C._dispatch_get_all_op_names


def schema_of(operator: Operator) -> torch.FunctionSchema:
    """Nothing public gives an operator's argument names, types and defaults."""
    return operator._schema


def is_mutating(target: object) -> bool:
    """Whether a graph's node calls an operator that writes to an argument."""
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


# An `if` on a size that depends on data cannot be traced. This leaves the check to run time.
check = torch._check
# Checks a tensor's value without reading it, so it also takes fake tensors.
assert_async = torch._assert_async


# Autograd. torch.library.register_autograd drops tangents and fails under torch.func, so the
# operators have an autograd kernel of their own, made of the parts that PyTorch's are made of.

# The dispatcher calls a kernel once for each level of torch.func. torch.autograd.Function would
# walk those levels again. Its base class does not, but may be applied only inside this context.
SingleLevelFunction = _SingleLevelFunction
allow_single_level_function = enable_single_level_autograd_function

# A kernel passes a call on with the first, and inside the second, so as not to be entered again.
KEYS_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
below_autograd = torch._C._AutoDispatchBelowAutograd
# Whether this thread is inside that context, or in inference mode.
is_below_autograd: Callable[[], bool] = partial(
    torch._C._dispatch_tls_is_dispatch_key_excluded, torch.DispatchKey.AutogradFunctionality
)

# ctx.needs_input_grad does not say whether this backward pass was asked for that input.
will_execute_node = torch._C._will_engine_execute_node

# Forward mode's is_grad_enabled and set_grad_enabled. Function.apply turns it off.
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
set_forward_grad_enabled = torch._C._set_fwd_grad_enabled
forward_grad_enabled = forward_ad._set_fwd_grad_enabled

# The level of forward_ad.dual_level(), or -1 outside it. As a partial, it enters no Python frame.
dual_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
# Takes 1 microsecond, where forward_ad.unpack_dual takes 3.
unpack_dual = torch._unpack_dual

# Whether a transform of torch.func is running. debug_unwrap knows only of one tensor's wrappers.
is_transforming = torch._C._are_functorch_transforms_active
# How many dispatch modes are active, such as the one in which a compiler traces fake tensors.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
# The mode in which torch.export traces is not among those.
is_tracing_pre_dispatch: Callable[[], bool] = partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch.DispatchKey.PreDispatch
)


# The shortcut past the autograd kernel. Its caller expects any of these to raise if it has moved.

# The dispatch keys at which something traces or transforms a call.
TRACING_KEYS = (
    "PythonDispatcher",
    "PreDispatch",
    "FuncTorchDynamicLayerFrontMode",
    "PythonTLSSnapshot",
    "Batched",
    "Tracer",
    "Functionalize",
    "Python",
)


def direct_call(operator: Operator) -> Callable[..., object]:
    """Unlike the operator's own call, it enters no Python frame and seeks no __torch_function__."""
    return partial(torch._C._dispatch_call_boxed, operator._handle)


def keep_from_dynamo(function: Callable[..., object], *, and_callees: bool = True) -> None:
    """torch.compiler.disable would import Dynamo, and wrap the function in another."""
    eval_frame = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    strategy = eval_frame._FrameExecStrategy(
        skip, skip if and_callees else eval_frame._FrameAction.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


# torch.compile. Custom passes are supported, but only through Inductor's private package, which is
# slow to import.


def inductor_config() -> Any:
    return importlib.import_module("torch._inductor.config")


def inductor_pass_class() -> Any:
    return importlib.import_module("torch._inductor.custom_graph_pass").CustomGraphPass


def garbles_dtypes() -> bool:
    """Whether AOTInductor is compiling, in a release that hands operators the wrong dtypes."""
    state = sys.modules.get("torch._inductor.virtualized")
    return state is not None and state.V.aot_compilation and torch.__version__ < "2.12"


def mark_constant(function: _Function) -> _Function:
    """As torch.compiler.assume_constant_result, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# Modules

FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"
_HOOKS = (
    *FORWARD_HOOKS,
    "_backward_pre_hooks",
    "_backward_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)

# The keys under which a module's pickled state holds its tensors.
PARAMETERS, BUFFERS = "_parameters", "_buffers"

# The children in which torch.compile and checkpoint_wrapper hold the module that they wrap.
COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"


def has_hooks(module: nn.Module) -> bool:
    """Hooks can be added and removed in public, but not listed."""
    return any(getattr(module, hooks) for hooks in _HOOKS)


def has_global_forward_hooks() -> bool:
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own table. named_children gives a child that has two names only once."""
    return module._modules


def member_names(module: nn.Module) -> set[str]:
    """Of its parameters, buffers and children. The public iterators omit those that are None."""
    return {*module._parameters, *module._buffers, *module._modules}


def rebind_compiled(wrapper: nn.Module) -> None:
    """Has torch.compile's wrapper call the child that it holds now, not the one it was given."""
    wrapper._initialize()  # type: ignore[operator]


# A hook that is registered in public is pickled with the module. One in this table need not be.
LOAD_HOOKS = "_load_state_dict_pre_hooks"

# nn.DataParallel copies a module for each call. A copy has this mark, and a table of children.
REPLICA_MARK, CHILDREN = "_is_replica", "_modules"
REPLICATE = "_replicate_for_data_parallel"

# A module's calls go to this attribute, if it is set. Unlike a new forward, Dynamo ignores it.
DIVERTED_CALL = "_compiled_call_impl"
# Where they go otherwise. As an attrgetter, it gives Dynamo no frame to compile.
call_with_hooks: Callable[[nn.Module], Callable[..., Any]] = attrgetter("_call_impl")
# None, unless Dynamo will be offered the next frame. is_compiling() is False until it takes one.
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
# torch.is_autocast_enabled needs the name of a device, which takes longer to get than this to run.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# torch.jit.is_tracing, without its two Python frames.
is_jit_tracing = torch._C._is_tracing


def is_export_running() -> bool:
    """torch.compiler.is_exporting() is still False while torch.export collects the parameters."""
    tracer = sys.modules.get("torch.export._trace")
    return tracer is not None and tracer._EXPORT_MODULE_HIERARCHY is not None


# Tensor subclasses. PyTorch's manual describes these, but has given them no public names.

# A tensor with a shape, dtype and device, but no memory.
make_wrapper = torch.Tensor._make_wrapper_subclass
# Inside this, a call goes on to __torch_dispatch__.
without_torch_function = torch._C.DisableTorchFunctionSubclass
# With this attribute, an instance of a subclass counts as an nn.Parameter.
PARAMETER_MARK = "_is_param"


def forbid_address(wrapper: torch.Tensor, message: str) -> None:
    """Has C++ code that asks for a wrapper's address raise, and not follow a null pointer."""
    if forbid := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        with without_torch_function():
            forbid(torch.Tensor.untyped_storage(wrapper)._cdata, message)
    else:  # a build without CUDA may lack that, and then guards only the addresses for writing
        torch._C._set_throw_on_mutable_data_ptr(wrapper)


def untraced() -> AbstractContextManager[object]:
    """Keeps calls out of the graph that torch.export is recording."""
    return torch.fx.experimental.proxy_tensor.disable_proxy_modes_tracing()


# The operators behind to(), item(), pin_memory() and torch._scaled_mm.
TO_COPY = torch.ops.aten._to_copy.default
ITEM = torch.ops.aten._local_scalar_dense.default
PIN_MEMORY = torch.ops.aten._pin_memory.default
SCALED_PRODUCTS = ("aten._scaled_mm", "aten._scaled_grouped_mm")


# DTensor. Its to_local() gives a view, and from_local() moves an offloaded shard to the GPU.

LOCAL_TENSOR = "_local_tensor"


def with_local(like: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor that is sharded like another, around a local tensor of any dtype and device."""
    meta = like._spec.tensor_meta._replace(dtype=local.dtype)
    spec = dataclasses.replace(like._spec, tensor_meta=meta)
    return type(like)(local, spec, requires_grad=False)  # type: ignore[no-any-return]
