"""Follows the time axis through a model, so that padding and chunking change no result."""
