"""What a GPU would do, for machines without one."""

import contextlib
from collections import Counter
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten


# Flash attention.


def row_by_row(q, k, v, starts, longest, dropout, seed, window):
    """As in the real kernel, tokens past the last row are never written."""
    assert starts.dtype == torch.int32 and q.dtype in (torch.float16, torch.bfloat16) and q.stride(-1) == 1
    rng, rows = torch.Generator().manual_seed(seed), []
    for start, stop in pairwise(starts.tolist()):
        assert 0 < stop - start <= longest
        scores = torch.einsum("qad,kad->aqk", q[start:stop].float(), k[start:stop].float()) / q.size(-1) ** 0.5
        if window:
            band = torch.ones_like(scores).triu(-window["window_size_left"]).tril(window["window_size_right"])
            scores = scores + band.log()
        weights = scores.softmax(-1) * (torch.rand(scores.shape, generator=rng) >= dropout) / (1 - dropout)
        rows.append(torch.einsum("aqk,kad->qad", weights, v[start:stop].float()))
    return torch.cat([*rows, q[stop:].float() * torch.nan]).to(q.dtype)


@contextlib.contextmanager
def flash_on_the_cpu(fault=None):
    """CPU kernels for the two operators, so that PyTorch's own schema and derivative are used. Yields the calls."""
    calls = Counter()

    def forward(q, k, v, starts, key_starts, longest, longest_key, dropout, is_causal, return_debug_mask, **window):
        calls["forward"] += 1
        assert not is_causal and torch.equal(starts, key_starts) and longest == longest_key
        if fault == "missing":
            raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")
        if fault == "no window":
            window = {}
        if fault == "rows mix":
            starts, longest = starts[[0, -1]], len(q)
        seed = int(torch.randint(2**31, ())) if dropout else 0
        with torch.autocast("cpu", enabled=False):
            output = row_by_row(q, k, v, starts, longest, 0.0 if fault == "no dropout" else dropout, seed, window)
        state = torch.tensor([seed, 0], dtype=torch.uint64)
        return output, torch.zeros(q.size(1), len(q)), state, state[1].clone(), q.new_empty(0)

    def backward(
        gradient, q, k, v, out, logsumexp, starts, key_starts, longest, _, dropout, is_causal, state, unused, **window
    ):
        seed = int(state[0]) + (fault == "other mask")
        with torch._C._ForceDispatchKeyGuard(*plain_dispatch), torch.enable_grad():
            inputs = [part.detach().requires_grad_() for part in (q, k, v)]
            gradients = torch.autograd.grad(
                row_by_row(*inputs, starts, longest, dropout, seed, window), inputs, gradient
            )
        return tuple(part * torch.nan if fault == "nan" else part.contiguous() for part in gradients)

    plain_dispatch = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


# The meta device as the GPU.


def to_meta(value):
    is_cuda = isinstance(value, torch.device) and value.type == "cuda"
    return torch.device("meta") if is_cuda else value


class AsCuda(TorchFunctionMode):
    """Sends to the meta device what is meant for CUDA, pins memory in name, and casts as bf16 autocast would."""

    def __init__(self):
        super().__init__()
        self.pinned = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args)
        args, kwargs = tree_map(to_meta, (args, kwargs or {}))
        if function is torch.Tensor.pin_memory:
            self.pinned.append(args[0].clone())
            return self.pinned[-1]
        if function in (F.linear, F.conv2d):
            args = [part.bfloat16() if isinstance(part, torch.Tensor) else part for part in args]
        if function is F.layer_norm:
            args = [args[0].float(), *args[1:]]
        if function is F.dropout and kwargs["training"] and kwargs["p"]:  # one kernel on CUDA, three on meta
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return function(*args, **kwargs)


class Watch(TorchDispatchMode):
    """Fails on what would be an error or a wait on a GPU, and counts the operators that would launch a kernel."""

    WAITS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount)

    def __init__(self, pinned):
        super().__init__()
        self.pinned = pinned
        self.launches = Counter()
        self.casts = 0  # counted apart: most are autocast's
        self.copies = 0
        self.product_widths = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operator.overloadpacket
        tensors = [part for part in tree_leaves((args, kwargs)) if isinstance(part, torch.Tensor)]
        on_gpu = any(tensor.is_meta for tensor in tensors)
        if name is aten._to_copy and kwargs.get("device", args[0].device) != args[0].device:
            assert not on_gpu, "a wait: a copy back to the CPU"
            is_pinned = any(args[0].data_ptr() == buffer.data_ptr() for buffer in self.pinned)
            assert is_pinned and kwargs.get("non_blocking"), "an unpinned copy"
            self.copies += 1
        elif on_gpu:
            assert name not in self.WAITS, f"a wait: {operator}"
            if name in (aten.index, aten.index_put, aten.index_put_):
                assert not any(index is not None and index.dtype == torch.bool for index in args[1]), "a wait: a mask"
            assert all(tensor.is_meta or tensor.ndim == 0 for tensor in tensors), f"mixed devices: {operator}"
        output = operator(*args, **kwargs)

        on_gpu = on_gpu or any(isinstance(part, torch.Tensor) and part.is_meta for part in tree_leaves(output))
        if name is aten._to_copy and args[0].is_meta:
            self.casts += 1
        elif on_gpu and not (operator.is_view or name is aten._unsafe_view or "empty" in str(name)):
            self.launches[str(name)] += 1
        if on_gpu and name in (aten.mm, aten.addmm):
            self.product_widths.update(args[-1].shape)
        return output
