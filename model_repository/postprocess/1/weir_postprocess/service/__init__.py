"""Postprocess as a service: frames in, tensors out, and the back channel to the decoder."""
