"""Says which format each of vLLM's layers has. None stands for a layer that stays float.

As in mirgemm's own loader, the stored dtypes tell which layers are FP8, and not an ignore list.
"""

import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from vllm.config import get_current_vllm_config
from vllm.model_executor.models.utils import WeightsMapper

from mirgemm import MirgemmConfig, WeightFormat, read_weight_formats

if TYPE_CHECKING:
    from mirgemm._vllm.config import Config

# Those that hand each layer the tensors of the checkpoint's safetensors files.
_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")
_OPTIONS = ("recipe", "skip", "include")
# Not every model declares these.
_MERGED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|embeddings?|wte)\.weight$")


class LayerFormats:
    def __init__(self, config: "Config") -> None:
        engine = get_current_vllm_config()
        load_format, options = engine.load_config.load_format, _options(engine.additional_config)
        self._config, self._options = config, MirgemmConfig(**options)  # type: ignore[arg-type]
        self.is_dummy: bool = load_format == "dummy"
        self._stored: dict[str, WeightFormat | None] = {}
        if self.is_dummy:
            if config.is_prequantized and "recipe" not in options:
                raise RuntimeError("mirgemm: dummy weights have no stored format: name a recipe")
        elif load_format in _LOAD_FORMATS:
            self._stored = read_weight_formats(
                config.model_name,
                revision=config.revision,
                cache_dir=engine.load_config.download_dir,
                token=engine.model_config.hf_token,
            )
        else:
            raise RuntimeError(
                f"mirgemm: --load-format must be dummy or one of {', '.join(_LOAD_FORMATS)}, "
                f"got {load_format}"
            )

        counts = Counter(filter(None, self._stored.values()))
        self._commonest = max(counts, key=counts.__getitem__, default=None)
        self._asked: set[str] = set()
        if self.is_fp8 and options:
            raise RuntimeError(
                f"mirgemm: {config.model_name} is FP8 already, and is never quantized again: "
                f"serve it without {' and '.join(options)}"
            )
        self.check_asked(filter(_EMBEDDING.search, self._stored))

    @property
    def is_fp8(self) -> bool:
        return self._commonest is not None

    def rename(self, mapper: WeightsMapper) -> None:
        self._stored = mapper.apply_dict(self._stored)

    def of_linear(self, prefix: str, *, is_sensitive: bool = False) -> WeightFormat | None:
        """Heads and routers are sensitive, and stay float unless they are stored so or included."""
        parent, dot, name = prefix.rpartition(".")
        merged = _MERGED | self._config.packed_modules_mapping
        layers = [prefix, *(parent + dot + part for part in merged.get(name, ()))]
        if not self.is_fp8:
            is_left = is_sensitive and not _matches(layers, self._options.include)
            return None if is_left else self._by_recipe(layers)
        names = [f"{layer}.weight" for layer in layers]
        self._asked.update(names)
        return self._as_stored(prefix, names, None if is_sensitive else self._commonest)

    def of_experts(self, prefix: str) -> WeightFormat | None:
        if not self.is_fp8:
            return self._by_recipe([prefix])
        return self._as_stored(prefix, self.names_in(prefix), self._commonest)

    def names_in(self, prefix: str) -> list[str]:
        return [name for name in self._stored if name.startswith(f"{prefix}.")]

    def check_asked(self, names: Iterable[str]) -> None:
        """vLLM casts the weight of a layer that it builds as float, and may drop the scale."""
        for name in names:
            format = self._stored.get(name)
            if format and format.scale_name and name not in self._asked:
                raise RuntimeError(f"mirgemm: {name} is FP8, but vLLM takes only floats for it")

    def _by_recipe(self, layers: list[str]) -> WeightFormat | None:
        is_skipped = _matches(layers, self._options.skip)
        return None if is_skipped else WeightFormat.from_recipe(self._options.recipe)

    def _as_stored(
        self, prefix: str, names: list[str], guess: WeightFormat | None
    ) -> WeightFormat | None:
        """Some models rename tensors only as they load them. The loader refuses a wrong guess."""
        formats = {self._stored[name]: name for name in names if name in self._stored}
        if len(formats) > 1:
            first, second, *_ = formats.values()
            raise RuntimeError(
                f"mirgemm: vLLM merges {first} and {second} into {prefix}, "
                "but they are not quantized alike"
            )
        return next(iter(formats), guess)


def _options(additional_config: object) -> dict[str, object]:
    options = additional_config.get("mirgemm", {}) if isinstance(additional_config, dict) else {}
    if not isinstance(options, dict) or options.keys() - _OPTIONS:
        raise ValueError(
            f"mirgemm: its --additional-config must be an object with any of "
            f"{', '.join(_OPTIONS)}, got {options!r}"
        )
    return options


def _matches(layers: list[str], globs: list[str]) -> bool:
    return any(fnmatchcase(layer, glob) for layer in layers for glob in globs)
