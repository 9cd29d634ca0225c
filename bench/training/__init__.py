"""Trains a small draft head on two CPU cores: ``python -m bench.training FOLDER``."""
