"""Arguments in tags, with raw strings and other values in JSON."""
