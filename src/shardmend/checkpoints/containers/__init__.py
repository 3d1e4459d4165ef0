"""Single files that hold tensors: pickle, zip and safetensors. Lengths are validated here, and trusted afterwards."""
