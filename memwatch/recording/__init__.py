"""The stored format: the only interface between a job and everything that shows it."""
