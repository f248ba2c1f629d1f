"""Whole applications, to run from the root of this repository."""
