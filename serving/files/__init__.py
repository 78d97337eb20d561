"""Prediction from files to files: readers, writers and the resumable job between them."""
