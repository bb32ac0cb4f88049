"""A depthwise convolution along each row of packed tokens, for modern.py and convbert.py."""

import torch.nn.functional as F
from torch import Tensor, nn

from model import Packing


class RowConvolution(nn.Conv2d):
    """Padding is zero, as is the convolution's own border, so neither it nor another row is ever seen."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__(hidden, hidden, (1, width), padding=(0, width // 2), groups=hidden, bias=False)

    def forward(self, x: Tensor, rows: Packing) -> Tensor:  # type: ignore[override]
        """From (N, H) to (N, H). As an image with its channels last in memory, it needs no transposed copy."""
        image = rows.pad(x)[:, None].permute(0, 3, 1, 2)  # (B, H, 1, T)
        weight = self.weight.flatten().view_as(self.weight)  # so that its gradient has the strides that DDP expects
        return rows.pack(F.conv2d(image, weight, None, 1, self.padding, 1, self.groups).permute(0, 2, 3, 1).squeeze(1))
