"""An always-on memory monitor for long PyTorch training jobs."""
