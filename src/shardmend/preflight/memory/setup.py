"""A way to train a model. The defaults are bf16, fused AdamW and PyTorch's fused attention."""

from dataclasses import dataclass
from typing import Literal

Strategy = Literal["single", "ddp", "zero1", "zero2", "zero3", "fsdp2"]
Offload = Literal["none", "optimizer", "all"]

GPUS_PER_NODE = 8


@dataclass(frozen=True)
class Tuning:
    """DeepSpeed's settings that decide memory, with its defaults. Sizes are in elements."""

    reduce_bucket_size: int = 500_000_000
    overlap_comm: bool = False
    """At stage 3 it costs no memory."""
    sub_group_size: int = 1_000_000_000
    prefetch_bucket_size: int = 50_000_000
    max_live_parameters: int = 1_000_000_000
    max_reuse_distance: int = 1_000_000_000
    param_persistence_threshold: int = 100_000


@dataclass(frozen=True)
class Setup:
    strategy: Strategy
    gpus: int
    micro_batch: int
    seq_len: int
    checkpointing: bool = False
    lora_rank: int = 0
    accumulation: int = 1
    offload: Offload = "none"
    fp32: bool = False
    """DeepSpeed with neither bf16 nor fp16."""
    tuning: Tuning = Tuning()

    @property
    def zero_stage(self) -> int:
        return int(self.strategy[-1]) if self.strategy.startswith("zero") else 0

    @property
    def autocast(self) -> bool:
        """The others compute with 16-bit weights, and cast nothing on the way."""
        return self.strategy in ("single", "ddp")

    @property
    def compute_bytes(self) -> int:
        return 4 if self.fp32 else 2

    @property
    def tokens(self) -> int:
        return self.micro_batch * self.seq_len

    @property
    def label(self) -> str:
        offload = {"none": "", "optimizer": ", optimizer offloaded", "all": ", all offloaded"}[self.offload]
        return self.strategy + offload + ", checkpointing" * self.checkpointing

    def label_with_changes(self, asked: "Setup") -> str:
        """The label, and whatever else differs from the setup that was asked for."""
        changes = {
            f"micro batch {self.micro_batch}": self.micro_batch != asked.micro_batch,
            f"{self.gpus} GPUs": self.gpus != asked.gpus,
            f"LoRA rank {self.lora_rank}": self.lora_rank != asked.lora_rank,
            f"{self.seq_len:,} tokens": self.seq_len != asked.seq_len,
        }
        return ", ".join([self.label, *(text for text, differs in changes.items() if differs)])
