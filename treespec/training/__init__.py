"""Trains a drafter for a model on chats that the model writes itself: `treespec train`."""
