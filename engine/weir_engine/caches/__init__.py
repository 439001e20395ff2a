"""Which blocks and recurrent states each sequence holds, and what others may reuse."""
