"""For training loops that belong to other libraries."""
