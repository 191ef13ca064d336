"""The policy of `collect-torch`. It has a file of its own, so that workers import PyTorch and little else."""

import torch
from torch import nn


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))

    def forward(self, obs):
        return torch.multinomial(self.logits(obs).softmax(-1), 1)[..., 0]
