"""`lint`: check configs, training scripts and launch scripts. Each rule is defined beside the check that uses it."""
