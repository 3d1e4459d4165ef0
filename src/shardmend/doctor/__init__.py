"""Diagnoses a run from everything that it left behind. `diagnosis.diagnose_run` is the entry point.

1. `facts` gathers immutable facts: an `inventory` of files, and what the logs, configs and checkpoints in it say.
2. `root_cause` links causes to their effects, and chooses the root.
3. `wording` writes the findings, and `suggestions` lists the commands to run next.
4. `screen` and `report` render the result.
"""
