"""The batched decode loop, and what a drafter on the device sees of it. It needs torch."""

from treespec.decode._protocols import BatchDrafter, Output, State

__all__ = ["BatchDrafter", "Output", "State"]
