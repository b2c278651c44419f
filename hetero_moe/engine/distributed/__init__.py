"""Running a model on several ranks."""
