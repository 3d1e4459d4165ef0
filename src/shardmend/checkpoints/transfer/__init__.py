"""Moving tensor bytes: `plan` turns tensors into tasks, `executor` runs them, and `worker` is the inner loop."""
