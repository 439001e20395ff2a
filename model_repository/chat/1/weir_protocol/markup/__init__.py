"""The one tracker of markup, which turns bytes into spans for both steps."""
