"""Sending a message at each tick of a clock, once however many workers run."""
