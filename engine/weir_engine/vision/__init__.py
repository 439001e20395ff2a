"""Images on the local backend: a checkpoint's processor and tower, and what they give a step."""
