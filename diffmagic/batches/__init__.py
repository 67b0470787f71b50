"""`--over` and `--cluster`: summing over batches, here or on Dask's workers."""

from diffmagic.batches.batched import Batched

__all__ = ["Batched"]
