"""A PyTorch program on integers. PyTorch alone refuses it on a GPU, and its bools anywhere."""

import torch

import matmill

matmill.enable()  # The only change.

device = "cuda" if torch.cuda.is_available() else "cpu"
step = torch.eye(512, dtype=torch.int64, device=device).roll(1, 0)
ring = step + step.T

walks = torch.linalg.matrix_power(ring, 60)
near = ring.bool() @ ring.bool()
print(f"{walks[0, 0]:,} closed walks of 60 steps; two steps reach {near[0].sum()} vertices")
