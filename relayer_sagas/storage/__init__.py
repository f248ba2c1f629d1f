"""All of the library's SQL. Internal."""
