"""Runs the same job without memwatch and with it, and compares. See docs/compatibility.md."""
