"""The ways of writing a call's arguments. Each has its syntax and writer, its parser and its grammar."""
