"""Queries for operators. No delivery runs them."""
