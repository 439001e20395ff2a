"""From a step's logits to the tokens that the rules accept."""
