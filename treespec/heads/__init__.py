"""Trained draft heads, one file a family. `treespec.hf.load_drafter` is the way in."""
