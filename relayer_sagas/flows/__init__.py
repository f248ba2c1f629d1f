"""Flows: sagas whose steps come in a known order."""
