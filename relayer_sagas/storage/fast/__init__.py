"""Shortcuts around SQLAlchemy. The plain ORM path is complete, and is the specification that these must equal.

Only a dialect's own `fast` uses this package. `eligibility` alone decides what may be cut short.
"""
