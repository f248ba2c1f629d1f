"""From objects to envelopes and back. Internal."""
