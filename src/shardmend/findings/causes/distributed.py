"""Causes between the ranks of a run."""

from shardmend.findings.catalogue import rule

PORT_IN_USE = rule(
    "port-in-use",
    "error",
    "The rendezvous port is taken, by another job or by what is left of an earlier one.",
    "Give the launcher another port (`--master_port`, or Accelerate's `--main_process_port`), or stop the leftover "
    "job.",
    follow_up="env",
)
RENDEZVOUS_UNREACHABLE = rule(
    "rendezvous-unreachable",
    "error",
    "Some ranks cannot reach the first node, or never start, so the process group does not form.",
    "Check `MASTER_ADDR`, that its name resolves on every node, that the port is open, and that all nodes were "
    "started.",
    same_fault_as=("launch-node-count",),
)
LAUNCHER_SSH = rule(
    "launcher-ssh",
    "error",
    "DeepSpeed's multi-node launcher cannot log in to a node, or has no pdsh.",
    "Set up key-based ssh, known hosts and pdsh for every host of the hostfile, or launch with `--no_ssh`, torchrun "
    "or srun.",
)
GPU_COUNT_MISMATCH = rule(
    "gpu-count-mismatch",
    "error",
    "There are more ranks on a node than visible GPUs, or two ranks chose the same one.",
    "Start one rank for each visible GPU, and call `torch.cuda.set_device` with the local rank, not the global one.",
    same_fault_as=("launch-gpu-count", "launch-task-count"),
)
NCCL_WRONG_INTERFACE = rule(
    "nccl-wrong-interface",
    "error",
    "NCCL or gloo uses a network interface that is absent, or that the other nodes cannot reach.",
    "Set `NCCL_SOCKET_IFNAME` and `GLOO_SOCKET_IFNAME` to an interface that `ip addr` shows on that node and that "
    "routes to the others.",
    follow_up="env",
)
NCCL_P2P = rule(
    "nccl-p2p",
    "error",
    "Peer-to-peer transfers between the GPUs of a node do not work.",
    "Confirm with `NCCL_P2P_DISABLE=1`. To cure it, turn off PCI ACS or the IOMMU.",
)
NCCL_INFINIBAND = rule(
    "nccl-infiniband",
    "error",
    'InfiniBand or RoCE is misconfigured. "Cannot allocate memory" from a verbs call is the limit on locked memory.',
    "Set `ulimit -l unlimited`, and check `NCCL_IB_HCA` and `NCCL_IB_GID_INDEX`. `NCCL_IB_DISABLE=1` works, but is "
    "slow.",
)
COLLECTIVE_MISMATCH = rule(
    "collective-mismatch",
    "error",
    "The ranks did not issue the same collectives in the same order, so they wait for each other.",
    "Call saves, barriers, gathers and synchronised logging on every rank, with tensors of the same shape.",
    same_fault_as=("script-collective-on-one-rank", "script-save-on-one-rank"),
)
UNEVEN_DATA = rule(
    "uneven-data",
    "error",
    "One rank ran out of batches while the others still had steps to take.",
    "Give every rank the same number of steps, or use DDP's `join()`. `drop_last` does not even out iterable or "
    "file-sharded data.",
)
SLOW_RANK_TIMEOUT = rule(
    "slow-rank-timeout",
    "error",
    "One rank was busy for longer than the others were willing to wait.",
    "Do that work before the job, or raise the time-out (`ddp_timeout`, or `timeout=` of `init_process_group`).",
    same_fault_as=("script-collective-on-one-rank", "script-save-on-one-rank"),
)
DDP_UNUSED_PARAMS = rule(
    "ddp-unused-params",
    "error",
    "Some parameters got no gradient, and DDP was still waiting for them at the next step.",
    "Freeze or remove them, or set `find_unused_parameters=True`.",
)
DDP_READY_TWICE = rule(
    "ddp-ready-twice",
    "error",
    "DDP got a parameter's gradient twice in one step. Reentrant gradient checkpointing does this.",
    "Checkpoint with `use_reentrant=False`, and set `find_unused_parameters=False`.",
)
ZERO3_PARAM_NOT_GATHERED = rule(
    "zero3-param-not-gathered",
    "error",
    "A model whose parameters ZeRO-3 has partitioned is used outside its engine, where they are empty. The "
    "checkpoint is not at fault.",
    "Initialise that model with DeepSpeed too, use it inside `deepspeed.zero.GatheredParameters`, or build it "
    "outside `zero.Init`.",
)
FSDP_WRAP_CLASS = rule(
    "fsdp-wrap-class",
    "error",
    "FSDP's wrapping policy names a layer class that this model does not have.",
    "Name the model's own decoder layer class in `fsdp_transformer_layer_cls_to_wrap`, or leave the setting out.",
)
