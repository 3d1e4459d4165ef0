"""`env`: gather facts about a machine or from a pasted report, then judge them. torch runs only in a child."""
