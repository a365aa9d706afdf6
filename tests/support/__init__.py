"""What the tests share: tiny models, and slow readings of the definitions."""

import os

import torch

if not torch.cuda.is_available():  # Triton reads this when it is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
