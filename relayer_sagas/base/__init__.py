"""Primitives that every layer shares. Internal."""
