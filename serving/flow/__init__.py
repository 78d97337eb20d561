"""Optical flow from an exported RAFT."""
