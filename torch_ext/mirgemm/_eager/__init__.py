"""Runs a converted model's small modules through the fused operators, with no compiler.

| Module | Does |
|---|---|
| ``symbols``, ``tracing`` | record a forward that only computes, such as an MLP's or a norm's |
| ``facts`` | hold all that the recording assumed of the module, to be checked in every call |
| ``plans`` | fuse the recording, with the passes that ``torch.compile`` gets |
| ``diversion`` | sends a module's calls to its plan when that is safe, and else to its forward |
"""

from mirgemm._eager.diversion import fuse_modules

__all__ = ["fuse_modules"]
