"""What the decoder, the postprocess model and the client must agree on."""
