"""Runs inside the job: finds steps, samples them, and acts on the verdicts."""
