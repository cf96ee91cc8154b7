"""Things that jobs do. Each runs in the middle of the small job of `harness.job`."""
