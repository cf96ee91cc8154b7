"""Advice that more than one detector gives."""

LARGE_INPUT = "cap, split or drop inputs of this size"
SMALLER_STEP = "use a smaller batch, bf16 or checkpointing; `memwatch explain` ranks them by bytes saved"
FRAGMENTATION = (
    "launch with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad inputs to a few sizes if that is set already"
)
