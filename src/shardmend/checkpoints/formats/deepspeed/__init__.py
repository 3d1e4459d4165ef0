"""DeepSpeed checkpoints: ZeRO 0 to 3, universal, and expert, pipeline or tensor parallel.

`save_checkpoint` writes a folder, such as `global_step500`, that DeepSpeed calls a tag, and puts its name in a file
called `latest`. A tag holds two main kinds of file:

- Model states (`*_model_states.pt`): the module's state dict in the training precision, each trained parameter's name
  and shape, the config and the counters. There is one such file, or one for each rank under ZeRO-3.
- Optimizer states (`*_optim_states.pt`), one for each data-parallel rank: that rank's partition of the fp32 master
  weights and of the moments. A partition is a flat tensor without names, so only the model states can explain it.

Pipeline and tensor parallelism repeat those files for each model-parallel rank, which their names call `mp_rank`.

`reader` picks the tag, and `tag` reads it: `files` parses each file, `ranks` assigns the files to ranks, `zero` turns
their partitions into tensors, and `model_parallel` joins the model-parallel ranks. `writer` writes a ZeRO checkpoint.
"""
