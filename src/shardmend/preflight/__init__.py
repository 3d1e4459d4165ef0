"""What can be checked before a job starts: its configs, its memory and its machine."""
