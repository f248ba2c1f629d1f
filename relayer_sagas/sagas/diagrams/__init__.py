"""Drawing a saga's process, as declared and as observed."""
