"""Single files that hold tensors. Every length is checked here, and trusted afterwards."""
