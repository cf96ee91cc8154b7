"""Runs inside the job: hooks and probes, which submit events to the evaluator, and the recording of what it says."""
