"""The prompt, the token rules and the postprocess stages in one process, with no Triton."""
