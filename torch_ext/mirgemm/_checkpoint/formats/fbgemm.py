"""`quant_method: fbgemm_fp8`."""

from mirgemm._checkpoint.formats.base import Format, Layout, for_every_weight
from mirgemm._checkpoint.settings import Settings
from mirgemm.nn._scheme import Scheme

_DEFAULT_BOUND = 1200.0  # what transformers assumes of a config without one


def read(config: Settings) -> Format:
    key = "activation_scale_ub"
    bound = config.limit(key) if key in config else _DEFAULT_BOUND
    layout = Layout("row", Scheme(act_quant="token", act_amax_limit=bound))
    return Format("fbgemm_fp8", for_every_weight(layout), spare_names=("input_scale_ub",))
