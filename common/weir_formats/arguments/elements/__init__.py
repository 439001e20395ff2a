"""Arguments as nested elements that are named after their keys."""
