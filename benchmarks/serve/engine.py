"""One vLLM engine in this process, and the cases run on it."""

import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

from benchmarks.serve.cases import OURS, Case, Checkpoint
from benchmarks.serve.weights import draw
from mirgemm._vllm import register

_CACHED_TOKENS = 20480  # 128 requests of two blocks of 64, and some to spare
_CHECKED_STEPS = 4
_CHECKED_TOKENS = 16
_SPARE_STEPS = 2  # vLLM queues a step before it waits for the last
_EDGE_STEPS = 4  # at either end of a run, where the prompt is read or the queue runs dry


class Engine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        folder: Path,
        contender: str,
        cases: tuple[Case, ...],
        options: dict[str, Any],
    ) -> None:
        """``options`` are further arguments of ``vllm.LLM``."""

        class Loader(DefaultModelLoader):  # type: ignore[misc]
            def get_all_weights(self, *args: Any) -> Iterator[tuple[str, Tensor]]:
                return draw(checkpoint, current_platform.device_type)

        register_model_loader("safetensors")(Loader)
        register()  # as a checkout has no entry point
        self._model = model = checkpoint.model
        self.cache_bytes = _CACHED_TOKENS * model.layers * 2 * model.kv_heads * model.head_width * 2
        decoding = [case for case in cases if case.new_tokens > 1]
        settings = {
            "quantization": "mirgemm" if contender == OURS else None,
            "load_format": "safetensors",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_num_seqs": max(case.batch for case in cases),
            "max_num_batched_tokens": max(case.batch * case.prompt_tokens for case in cases),
            "max_model_len": max(case.prompt_tokens + case.new_tokens for case in cases),
            "compilation_config": {  # only the graphs that are used, to start sooner
                "decode_cudagraph_capture_request_sizes": sorted(c.batch for c in decoding),
                "prefill_cudagraph_capture_token_sizes": [decoding[0].prompt_tokens],
            },
            # Engines share the GPU, so none may size its cache by what is free.
            "kv_cache_memory_bytes": self.cache_bytes,
            "gpu_memory_utilization": 0.01,
        }
        self._engine = LLM(str(folder), **settings | options).llm_engine

    def log_probabilities(self, case: Case) -> list[float]:
        """Of a few tokens at each of the first steps. Every engine is made to choose alike."""
        tokens = list(range(_CHECKED_TOKENS))
        steps = min(case.new_tokens, _CHECKED_STEPS)
        _, results = self._run(case, steps, allowed_token_ids=[0], logprob_token_ids=tokens)
        return [
            position[token].logprob
            for result in sorted(results, key=lambda result: int(result.request_id))
            for position in result.outputs[0].logprobs
            for token in tokens
        ]

    def seconds(self, case: Case) -> float:
        times, _ = self._run(case, case.new_tokens)
        if case.new_tokens > 1:
            times = times[_EDGE_STEPS:-_EDGE_STEPS]
            return (times[-1] - times[0]) / (len(times) - 1)
        return times[-1] - times[0]

    def _run(self, case: Case, new_tokens: int, **options: Any) -> tuple[list[float], list[Any]]:
        """Returns the times before and after each step, and the finished requests."""
        sampling = SamplingParams(
            temperature=0,
            max_tokens=new_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            **options,
        )
        for index in range(case.batch):
            tokens = random.Random(index).choices(
                range(self._model.vocabulary), k=case.prompt_tokens
            )
            self._engine.add_request(str(index), {"prompt_token_ids": tokens}, sampling)
        times, results = [time.perf_counter()], []
        while self._engine.has_unfinished_requests():
            results += self._engine.step()
            times.append(time.perf_counter())
        if len(times) - 1 > new_tokens + _SPARE_STEPS:
            raise RuntimeError(f"{case.name} took {len(times) - 1} steps, so some requests waited")
        return times, results
