"""Checks memwatch against this machine. It runs small jobs as a user would, and judges them by the public report."""
