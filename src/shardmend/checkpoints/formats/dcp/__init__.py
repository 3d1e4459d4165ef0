"""`torch.distributed.checkpoint` (DCP), with `.distcp` or safetensors data files."""
