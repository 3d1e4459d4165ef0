"""The suffixes of checkpoint files. This module imports no other, so any command can use it without a slower start."""

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
"""Files that `torch.save` writes."""
WEIGHT_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors")
"""Files that can be read by themselves."""


def suffix_pattern(*suffixes: str) -> str:
    """Return a regular expression that matches any one of the suffixes, and captures nothing."""
    return "(?:" + "|".join(suffixes).replace(".", r"\.") + ")"
