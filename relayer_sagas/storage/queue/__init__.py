"""Statements on the outbox, the inbox and the dead letters that every database takes."""
