"""Coverage-guided fuzzing of the markup tracker and postprocess. Only `__main__` needs atheris."""
