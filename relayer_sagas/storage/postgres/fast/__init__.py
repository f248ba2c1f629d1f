"""PostgreSQL's shortcuts, made of those in `storage.fast`. Only its dialect imports this package, and only `paths`."""
