"""A model's files in any format, opened as one kind of object."""
