"""PyTorch's side of the row ops that it has no function for."""

import torch


def rope(
    q: torch.Tensor,
    k: torch.Tensor,
    offset: int | torch.Tensor,
    base: float = 10000,
    interleaved: bool = False,
    frequencies: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotates each pair of elements as one complex number."""
    length, half = q.shape[2], q.shape[3] // 2
    if frequencies is None:
        frequencies = base ** (-torch.arange(half, dtype=torch.float64) / half)
    positions = torch.arange(length).reshape(length, 1) + torch.as_tensor(offset).reshape(-1, 1, 1, 1)
    rotation = torch.exp(1j * (positions * frequencies))

    def turn(x: torch.Tensor) -> torch.Tensor:
        if interleaved:
            return torch.view_as_real(torch.complex(x[..., 0::2], x[..., 1::2]) * rotation).flatten(3)
        turned = torch.complex(x[..., :half], x[..., half:]) * rotation
        return torch.cat([turned.real, turned.imag], -1)

    return turn(q), turn(k)
