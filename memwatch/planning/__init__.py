"""Answers before the long job starts: `explain` and `sweep`."""
