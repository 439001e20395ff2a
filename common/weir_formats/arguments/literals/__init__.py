"""Arguments as literals after bare keys: pythonic calls, and Gemma's."""
