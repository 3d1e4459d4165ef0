"""Checks to run before a job starts: `lint` in configs/, `plan` in memory/ and `env` in environment/."""
