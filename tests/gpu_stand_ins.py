"""What only a GPU has, rebuilt on the CPU, so that the GPU's own code runs in the tests."""

from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from disrouter.engines.hf.continuous_batching import DEVICE_CONFIGS

_ASK_THE_HOST = ("_local_scalar_dense", "nonzero", "lift_fresh", "masked_select")


def _flash(q, k, v, q_starts, k_starts, most_q, most_k, dropout, causal, debug, **options):
    """FlashAttention's variable-length call, with the checks that its kernel relies on."""
    used = options["seqused_k"]
    assert {q_starts.dtype, k_starts.dtype, used.dtype} == {torch.int32}
    assert len(q_starts) == len(k_starts) == len(used) + 1
    assert all(x.is_contiguous() for x in (q, k, v, q_starts, k_starts, used))
    assert not causal and used.max() <= most_k and q_starts.diff().max() <= most_q
    assert (k_starts[:-1] + used).max() <= len(k)
    out = torch.empty_like(q)
    for first, last, start, count in zip(q_starts, q_starts[1:], k_starts, used, strict=False):
        scores = torch.einsum("qhd,khd->hqk", q[first:last], k[start : start + count])
        weights = (scores * options["scale"]).softmax(-1)
        out[first:last] = torch.einsum("hqk,khd->qhd", weights, v[start : start + count])
    return out, *(q.new_zeros(0) for _ in range(4))


class _Recording(TorchDispatchMode):
    """Like a CUDA graph: a replay repeats the kernels on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not any(name in str(op) for name in _ASK_THE_HOST), f"a graph cannot hold {op}"
        # Detached, so that a weight is known by its memory and not by its name.
        held = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        out = op(*args, **kwargs or {})
        self.calls.append((op, held, kwargs or {}, out))
        return out

    def replay(self):
        for op, args, kwargs, out in self.calls:
            for old, new in zip(tree_leaves(out), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def gpu_config(**changes):
    """The GPU's device config, and a list that gains an entry for each graph captured."""
    graphs = []

    def capture(step, pool):
        with _Recording() as graph:
            step()
        graphs.append(graph)
        return graph.replay

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _flash, "CPU")
        yield replace(DEVICE_CONFIGS["cuda"], capture=capture, **changes), graphs
