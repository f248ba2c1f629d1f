"""Shortcuts around SQLAlchemy. The plain ORM path is complete, and is the specification that these must equal.

Only the PostgreSQL dialect imports this package, and only `paths`. `eligibility` alone decides what may be cut short.
"""
