"""Finds the layers that stay float unless they are included: output heads, routers and gates.

No later layer averages their errors out. A head's go straight into the result, and a router's send
tokens to other experts. Nothing is run, so a layer is known by its place, its sizes and its name.

An output head is the model's ``get_output_embeddings()``, lies in a transformers model's
``classifier``, or ends a module named like ``lm_head``, ``head``, ``score`` or ``bbox_embed``. So
is a last layer that has an output for each of an embedding's tokens, or that follows the model's
numbered blocks and narrows their result, as diffusers' ``proj_out`` does.

A router or gate has an output for each of the experts beside it, or is named like ``router``. Or it
is named like ``gate``, narrows its input, and feeds no layer beside it. Or it lies in such a
module.
"""

import re
from collections.abc import Iterator

from torch import nn

from mirgemm._torch_private import children_of
from mirgemm.nn._float_experts import stacks_experts
from mirgemm.nn._float_layers import is_transposed, linear_class, shape_of
from mirgemm.nn._origins import is_transformers
from mirgemm.nn._peft import without_adapters

_HEAD = re.compile(
    r"(\w+_)?(heads?|classifier|logits?|scores?|(class|bbox)_embed)(_proj|_layer|_?\d+)?|qa_outputs"
)
# Attention and MLPs have layers of these names too, so they count only after a model's blocks.
_LAST_LAYER = re.compile(r"fc|fc_out|output|output_(layer|proj|projection)|proj_out|final_layer")
_ROUTER = re.compile(r"(^|_)(router|routing)(_|$)")
_GATE = re.compile(r"(^|_)(gate|gating)(?!(_up)?_proj)(_|$)")
_ROUTER_CLASS = re.compile(r"(Router|Gate|Gating)$")


def roles_in(model: nn.Module) -> dict[nn.Module, str]:
    """Says what each such linear layer is."""
    model = without_adapters(model)
    roles = dict.fromkeys(_heads(model), "an output head")
    for module in model.modules():
        roles |= dict.fromkeys(_routers(module), "a router or gate")
        roles |= dict.fromkeys(
            _turned(module), "a square Conv1D that its parent may read as [K, N]"
        )
    return roles


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "lm_head":
            yield from _last_layers(module)
        # A classifier is trained whole on a new task, even beside adapters.
        if is_transformers(module) and (classifier := children_of(module).get("classifier")):
            yield from _layers_in(classifier)
        if callable(declared := getattr(module, "get_output_embeddings", None)):
            try:
                head = declared()
            except (AttributeError, NotImplementedError):  # as some of transformers' models do
                continue
            if isinstance(head, nn.Module):
                yield from _last_layers(head)

    has_blocks = False
    for name, module in model.named_children():
        if has_blocks and _LAST_LAYER.fullmatch(name):
            yield from _last_layers(module)
        parts = [(name, module), *(part for m in module.modules() for part in m.named_children())]
        has_blocks = has_blocks or any(_is_block(*part) for part in parts)

    outside = list(_outside_blocks(model))
    for name, module in outside:
        if _HEAD.fullmatch(name):
            yield from _last_layers(module)

    # Under any name, a last layer is a head if it has an output for each of an embedding's tokens,
    # or if it follows the blocks and narrows their result.
    vocabularies = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
    for layer in [module for _, module in outside if linear_class(module)][-1:]:
        outputs, inputs = shape_of(layer)
        follows_blocks = has_blocks and layer is _layers_in(model)[-1]
        if (outputs in vocabularies and outputs != inputs) or (follows_blocks and outputs < inputs):
            yield layer


def _routers(module: nn.Module) -> Iterator[nn.Module]:
    """The layers that a module chooses or weighs other layers' results with."""
    counts = set(_expert_counts(module))
    widths = {shape_of(layer)[1] for layer in module.children() if linear_class(layer)}
    for name, child in module.named_children():
        is_router = _ROUTER.search(name)
        is_gate = _GATE.search(name) or _ROUTER_CLASS.search(type(child).__name__)
        if linear_class(child):
            outputs, inputs = shape_of(child)
            # An MLP's gate is the input of a layer beside it, or holds up too and is twice that.
            feeds_a_layer = not widths.isdisjoint([outputs, outputs / 2])
            narrows = outputs < inputs and not feeds_a_layer
            if is_router or outputs in counts or (is_gate and narrows):
                yield child
        elif (is_router or is_gate) and (layers := _layers_in(child)):
            outputs, inputs = shape_of(layers[-1])[0], shape_of(layers[0])[1]
            if outputs in counts or outputs < inputs:
                yield from layers


def _turned(module: nn.Module) -> Iterator[nn.Module]:
    """An FP8 layer shows ``[N, K]``. transformers' own modules never multiply by such a weight."""
    if not type(module).__module__.startswith(("torch.", "transformers.")):
        for layer in module.children():
            if linear_class(layer) and is_transposed(layer) and len(set(shape_of(layer))) == 1:
                yield layer


def _expert_counts(module: nn.Module) -> Iterator[int]:
    for name, child in module.named_children():
        if stacks_experts(child):
            yield from (len(stack) for stack in child.parameters(recurse=False))
        elif "expert" in name and isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield len(child)


def _last_layers(head: nn.Module) -> list[nn.Module]:
    """A head may be a layer, a network that ends in one, or a list of heads."""
    if isinstance(head, nn.ModuleList | nn.ModuleDict):
        return [layer for each in head.children() for layer in _last_layers(each)]
    return _layers_in(head)[-1:]


def _layers_in(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if linear_class(layer)]


def _outside_blocks(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if not _is_block(name, child):
            yield name, child
            yield from _outside_blocks(child)


def _is_block(name: str, module: nn.Module) -> bool:
    """Whether a module is one of a numbered series, and has parts of its own."""
    return name.isdigit() and next(module.children(), None) is not None
