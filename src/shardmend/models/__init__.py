"""What a Transformers `config.json` says about the names and shapes of a model."""
