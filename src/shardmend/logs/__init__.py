"""Finds why a run failed, from its logs. The entry point is `diagnosis.diagnose`.

1. `parse` turns the files into a `ParsedRun` of events and metrics. Nothing after it reads a file.
2. `attempts` picks out the last attempt of a restarted job, and the errors that the run did not survive.
3. Each module in `detect` proposes candidate causes. The signatures of known errors are in `findings.causes`.
4. `ranking` chooses one candidate, and `attribution` finds its rank and host.
"""
