"""Runs the work whose cost a client chooses, in processes that can be killed."""
