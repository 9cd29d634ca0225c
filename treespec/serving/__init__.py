"""The OpenAI-compatible server behind `treespec serve`."""
