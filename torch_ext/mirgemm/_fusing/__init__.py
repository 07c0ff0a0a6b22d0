"""Rewrites a graph of ATen operators and products so that it calls the fused operators.

| Module | Does |
|---|---|
| ``passes`` | runs the four rewrites below in order |
| ``training`` | has ``quantize_dual`` compute a SwiGLU, or its gradients |
| ``epilogues`` | moves activations, gates and residual sums into products |
| ``siblings`` | gives products of one input one launch |
| ``producers`` | has whatever computes a product's input quantize it |
| ``tables`` | has Inductor compute a rotary embedding's sines and cosines once |
| ``activations``, ``norms`` | recognise those formulas |
| ``nodes``, ``calls`` | read and write a graph |
| ``inductor`` | hands the passes to ``torch.compile`` |
"""

from mirgemm._torch_private import mark_constant


@mark_constant  # so Dynamo runs it, and does not trace it
def install_passes() -> None:
    """Has Inductor fuse the graph that is being traced, and those after it."""
    from mirgemm._fusing import inductor  # which imports Inductor

    inductor.install()
