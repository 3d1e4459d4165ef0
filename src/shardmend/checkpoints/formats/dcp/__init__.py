"""`torch.distributed.checkpoint` (DCP).

Each rank writes a `.distcp` file of concatenated `torch.save` zips: one for each chunk of a tensor, and one for each
other value. Only the pickle `.metadata` says which zip is which. The variant with safetensors needs no such index.
"""
