"""The backend for an engine in another server. Only `vllm.py` knows which engine that is."""
