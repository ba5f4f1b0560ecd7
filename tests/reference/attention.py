"""PyTorch's attention, for the expressions of the case table."""

import torch
from torch.nn import functional


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None, scale: float | None = None
) -> torch.Tensor:
    """A bool mask selects keys; any other is added to the scores."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale, enable_gqa=True)


def offsets(queries: int, keys: int) -> torch.Tensor:
    """Each key's position minus each query's."""
    return torch.arange(keys) - torch.arange(queries).unsqueeze(1)
