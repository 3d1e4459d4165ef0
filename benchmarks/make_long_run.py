"""Train a tiny model with the Trainer, which logs each of 2,000 steps and keeps 200 checkpoints.

python benchmarks/make_long_run.py FOLDER
"""

import sys

import torch
import transformers

transformers.set_seed(0)
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
rows = [{"input_ids": ids, "labels": ids} for ids in (torch.randint(64, (256, 1)) + torch.arange(8)) % 64]
arguments = transformers.TrainingArguments(
    sys.argv[1], max_steps=2000, save_steps=10, logging_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.remove_callback(transformers.PrinterCallback)
trainer.train()
