"""Statements on sagas' states, history and timeouts that every database takes."""
