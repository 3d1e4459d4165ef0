"""How each tensor changes across the checkpoints of a run.

`measure` reads the `parameters` of each checkpoint through `streaming`, and fills a `History`. `anomalies` judges that
with the rules in `movements` and `stalls`, and `layers` sums it up by layer.
"""
