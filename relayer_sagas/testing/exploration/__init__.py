"""Trying every order of a story."""
