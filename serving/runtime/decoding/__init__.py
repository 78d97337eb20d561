"""Turns scores into classes, labels and continuations."""
