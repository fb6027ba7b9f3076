"""Rebuilds the loops of decoders, so that each can become one program that owns its caches."""
