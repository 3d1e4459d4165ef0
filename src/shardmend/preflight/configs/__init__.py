"""`lint`: what DeepSpeed, Accelerate and the Trainer will make of a config, a script or a launch line."""
