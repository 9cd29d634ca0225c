"""A transformers model on the CPU kernels: its whole pass in one call, or single operations."""
