"""Turns log files into a `ParsedRun` of events, metrics and settings. Nothing here names a cause."""
