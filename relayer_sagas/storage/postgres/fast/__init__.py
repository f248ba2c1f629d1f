"""Shortcuts around SQLAlchemy."""
