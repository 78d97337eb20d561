"""Follows the time axes through a model, so that padding and chunking change no result."""
