"""Runs records through an exported model: checks, batches, sessions, streams and decoding."""
