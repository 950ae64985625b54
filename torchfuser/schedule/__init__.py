"""Fusion groups to scheduled loop nests."""
