"""`env`: collect facts about a machine or from a pasted report, and check them. torch runs only in a subprocess."""
