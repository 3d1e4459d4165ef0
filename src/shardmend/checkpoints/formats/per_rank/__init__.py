"""Checkpoints in which every rank called `torch.save` on its own state: verl, Accelerate without DCP, and scripts."""
