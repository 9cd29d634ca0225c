"""One call of `generate`, as a drop-in or in the engine: its options, prefill and batch."""
