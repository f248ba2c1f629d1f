"""From a send to its rows in the outbox."""
