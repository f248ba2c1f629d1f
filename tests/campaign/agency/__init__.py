"""A travel agency of flows: outside steps, children, withdrawal, limits, a schedule, repairs and encryption."""
