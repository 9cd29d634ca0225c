"""Deciding which way of verifying is exact for a model and a call."""
