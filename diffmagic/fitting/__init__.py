"""`%%fit`: choosing an optimiser, running it, and saying how far its answer can be trusted."""
