"""The operators of vLLM's CPU build that its wheel for GPUs lacks, in plain PyTorch."""

import torch


def _write_cache(key, value, key_cache, value_cache, slots, isa, k_scale, v_scale, dtype):
    """A cache is `[blocks, heads, block size, head size]`."""
    is_real, size = slots >= 0, key_cache.shape[2]
    blocks, places = slots[is_real] // size, slots[is_real] % size
    for new, cache, scale in (key, key_cache, k_scale), (value, value_cache, v_scale):
        new = new[: len(slots)][is_real]
        if dtype != "auto":
            new = (new / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(cache.dtype)
        cache[blocks, :, places] = new


def _attend(query, key_cache, value_cache, output, starts, lengths, scale, causal, *more):
    slopes, window, tables, softcap, _, sinks, _, k_scale, v_scale, dtype = more
    assert causal
    assert (sinks, softcap) == (None, 0)

    def read(cache, scale, blocks, length):
        values = cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
        if dtype == "auto":
            return values
        return (values.view(torch.float8_e4m3fn).float() * scale).to(query.dtype)

    for start, stop, length, blocks in zip(starts, starts[1:], lengths, tables, strict=False):
        ages = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
        is_seen = (ages >= 0) & (ages < (window if window > 0 else length))
        bias = torch.zeros(()) if slopes is None else -slopes[:, None, None] * ages
        output[start:stop] = torch.nn.functional.scaled_dot_product_attention(
            query[start:stop].transpose(0, 1),
            read(key_cache, k_scale, blocks, length),
            read(value_cache, v_scale, blocks, length),
            bias.where(is_seen, -torch.inf).to(query.dtype),
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


def _attend_to_latents(output, query, cache, scale, tables, lengths):
    for index, (blocks, length) in enumerate(zip(tables, lengths, strict=True)):
        latents = cache[blocks].flatten(0, -2)[:length]
        weights = (query[index] @ latents.T * scale).softmax(-1)
        output[index] = weights @ latents[:, : output.shape[-1]]


def register():
    """vLLM calls this in each of its processes."""
    operators = {
        "cpu_attention_with_kv_cache": _attend,
        "cpu_attn_reshape_and_cache": _write_cache,
        "gelu_new": lambda y, x: y.copy_(torch.nn.functional.gelu(x, approximate="tanh")),
        "get_scheduler_metadata": lambda *_: torch.empty(0),
        "init_cpu_memory_env": lambda nodes: None,
        "mla_decode_kvcache": _attend_to_latents,
    }
    for name, function in operators.items():
        setattr(torch.ops._C, name, function)
