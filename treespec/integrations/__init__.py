"""Plug-ins for serving engines. They never import `treespec.hf`, as an engine pins its own."""
