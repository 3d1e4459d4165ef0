"""Writing a checkpoint that training can resume from: in another format, for other ranks, or restored as it was.

`reshard` runs three stages. `extraction` turns a checkpoint into a `TrainingState`, which belongs to no format. A
`Target` adapts that state to the job that will resume, and `write` streams it out with the source's other files.
"""
