"""An SGLang plugin for the tests: plain PyTorch for the GPU calls that two scenarios need.

One is HiCache's copy between device and host, the other LFM2's convolution. None of it is on
kvferry's path: the scheduler, the pools and the cache controller stay SGLang's own.
"""

import torch


def register():
    from sglang.srt.layers.attention.mamba import causal_conv1d
    from sglang.srt.mem_cache.pool_host import common, mha

    common._cuda_host_register = lambda *_: None
    mha.transfer_kv_direct = copy_rows
    causal_conv1d._causal_conv1d_fn_triton = convolve_prompts
    causal_conv1d._causal_conv1d_update_triton = convolve_step


def copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def convolve(x, state, weight, bias):
    """Continues from `state`, which has the axes (channel, tap), and brings it up to date."""
    history = torch.cat([state.to(x.dtype), x], dim=1)
    state.copy_(history[:, -state.shape[1] :])
    return torch.nn.functional.conv1d(history, weight[:, None], bias, groups=len(weight))


def convolve_prompts(
    x, weight, bias, *, conv_states, query_start_loc, cache_indices, has_initial_state, **_
):
    outputs = []
    prompts = x.split(query_start_loc.diff().tolist(), dim=1)
    for prompt, slot, resumed in zip(prompts, cache_indices, has_initial_state, strict=True):
        if not resumed:
            conv_states[slot] = 0
        outputs.append(convolve(prompt, conv_states[int(slot)], weight, bias))
    return torch.cat(outputs, dim=1)


def convolve_step(x, conv_state, weight, *, bias, conv_state_indices, **_):
    steps = zip(x, conv_state_indices.tolist(), strict=True)
    return torch.stack(
        [convolve(row[:, None], conv_state[slot], weight, bias)[:, 0] for row, slot in steps]
    )
