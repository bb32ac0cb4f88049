"""Whether to use flash attention: only where the card has it, and only after it has matched plain attention there."""

import torch
from torch import Tensor

from model import Config, Dropout, Packing, self_attention, suits_flash
from support.cli import first_line, note
from support.devices import PRECISIONS

LENGTHS = (150, 1, 37, 8)  # one row is longer than the kernel's blocks of 128
HEADS = 2
REACH = 3  # of local attention
TOLERANCE = 0.03  # bf16 keeps 8 bits


def flash_works(config: Config, device: torch.device, precision: str) -> bool:
    dtype = PRECISIONS[precision]
    head_size = config.hidden // config.heads
    if not (dtype and suits_flash(dtype, head_size) and has_flash(device)):
        return False
    try:
        fault = find_fault(head_size, dtype, device)
    except Exception as error:  # a private operator, which may change or be left out of a build
        fault = first_line(error)
    if fault:
        note(f"flash attention failed its check ({fault}), so attention runs on padded rows, which is slower")
    return not fault


def has_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def find_fault(head_size: int, dtype: torch.dtype, device: torch.device) -> str | None:
    rng = torch.Generator().manual_seed(0)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    qkv = torch.randn(sum(LENGTHS), 3 * HEADS * head_size, generator=rng).to(dtype)
    weights = torch.randn(sum(LENGTHS), HEADS * head_size, generator=rng).to(dtype)
    flash_rows = Packing.of(mask, device)._replace(flash=True)

    for reach in (None, REACH):
        expected = attend(qkv.float(), Packing.of(mask), weights, 0.0, reach)
        found = attend(qkv.to(device), flash_rows, weights, 0.0, reach)
        for name, ours, plain in zip(("output", "gradient"), found, expected, strict=True):
            if not is_close(ours, plain, TOLERANCE):
                return f"its {name} differs from plain attention's"

    # With equal scores and values of 1, a token's output is the share of its weights that were kept, over 1 - rate.
    # For a rate of a half, in a row of T tokens, that has a mean of 1 and a variance of 1 / T.
    even = torch.zeros_like(qkv)
    even[:, 2 * HEADS * head_size :] = 1
    output, gradient = attend(even.to(device), flash_rows, weights, dropout=0.5)
    kept = output[: LENGTHS[0]]
    if not (0.95 < kept.mean() < 1.05 and 0.5 < kept.var() * LENGTHS[0] < 2):
        return "its dropout has another rate"
    # The output is linear in the values, so these are equal only if the backward pass drops the same weights.
    value_gradient = gradient[:, 2 * HEADS * head_size :]
    if not is_close(value_gradient[: LENGTHS[0]].sum(0), (output * weights)[: LENGTHS[0]].sum(0), TOLERANCE):
        return "its backward pass drops other weights"
    return None


def attend(
    qkv: Tensor, rows: Packing, weights: Tensor, dropout: float, reach: int | None = None
) -> tuple[Tensor, Tensor]:
    """The output, and the gradient of its weighted sum. The random stream is left as it was."""
    qkv = qkv.clone().requires_grad_()
    with torch.random.fork_rng([qkv.device] if qkv.is_cuda else []):
        torch.manual_seed(0)
        output = self_attention(qkv, rows, HEADS, Dropout(dropout), reach)
    (gradient,) = torch.autograd.grad(output, qkv, weights.to(output))
    return output.detach().float().cpu(), gradient.float().cpu()


def is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """False for a NaN too."""
    return bool((found - expected).norm() <= tolerance * expected.norm())
