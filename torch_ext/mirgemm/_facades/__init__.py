"""What a layer shows of its FP8 weight and scale to code that was written for float layers.

A layer stores plain tensors, and multiplies by those. Code outside it gets a facade, a tensor
subclass with no memory of its own. A weight's stands for its scaled values, and a scale's refuses
to multiply, as those values hold it already. mirgemm's operators take either for what it wraps.
"""

from mirgemm._facades.base import Facade, stored_of
from mirgemm._facades.scale import ScaleFacade
from mirgemm._facades.shard import adopt_shard, is_shard, sharded_codes, show_codes
from mirgemm._facades.weight import Owner, WeightFacade

__all__ = [
    "Facade",
    "Owner",
    "ScaleFacade",
    "WeightFacade",
    "adopt_shard",
    "is_shard",
    "sharded_codes",
    "show_codes",
    "stored_of",
]
