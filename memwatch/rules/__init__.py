"""Verdicts over plain numbers: no torch and no I/O."""
