"""A number or two from a hidden state."""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

_MEMORY = 0.5  # the weight that earlier batches keep when the head adapts


class ValueHead(nn.Module):
    """v = b + mean_j(w_j z_j), where z is the hidden state, standardised over recent inputs.

    Hidden states of different contexts are nearly parallel, so a head on the raw ones is slow to
    learn their differences. As a mean, v moves by about the learning rate at each step of Adam,
    in a model of any width.
    """

    moments: Tensor  # each feature's decayed count, sum and sum of squares
    seen: Tensor  # the same, of the inputs that it has yet to adapt to

    def __init__(self, width: int, outputs: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs * (1 + width)))
        self.register_buffer("moments", torch.zeros(3, width))
        self.register_buffer("seen", torch.zeros(3, width), persistent=False)

    @property
    def rows(self) -> Tensor:
        """A row for each output: b, and then w."""
        return self.weight.view(-1, 1 + self.moments.shape[1])

    def forward(self, hidden: Tensor) -> Tensor:
        """Return a row for each hidden state, and a column for each output."""
        features = layer_norm(hidden.float(), hidden.shape[-1:])
        if torch.is_grad_enabled():
            self.seen += torch.stack([features.detach().pow(n).sum(0) for n in range(3)])
        if self.moments.any():
            mean, square = self.moments[1:] / self.moments[0]
            variance = (square - mean.square()).clamp(min=0)
            features = (features - mean) / (variance + 1e-3).sqrt()
        return self.rows[:, 0] + features @ self.rows[:, 1:].T / hidden.shape[-1]

    def adapt(self) -> None:
        """Take in the inputs learned from since the last call. Until then, packs are read alike."""
        self.moments = _MEMORY * self.moments + self.seen
        self.seen.zero_()
