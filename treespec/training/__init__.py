"""Making a drafter for a model from its own chats: `treespec train`."""

from treespec import hf as _  # noqa: F401 - first, as its own import ends with this package's
