"""Attention, the block, embeddings, and linear layers in each precision."""
