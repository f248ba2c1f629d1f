"""Deciding what a failure means for its message, and recording that. Consumers and routes share it."""
