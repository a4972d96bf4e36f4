"""Turns pictures and videos into rows that a decoder reads in place of token embeddings."""
