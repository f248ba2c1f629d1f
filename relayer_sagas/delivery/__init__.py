"""Applying one message once. It knows no saga, worker or broker. Internal."""
