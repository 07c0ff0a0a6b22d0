"""Questions about sizes that may be symbolic."""


def is_certain(condition: bool) -> bool:
    """Whether a condition on sizes holds for all that a graph may get. Asking adds no guard."""
    # Imported late, as it loads SymPy.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
