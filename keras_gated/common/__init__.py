"""Small helpers for arguments and tensors, which know nothing of recurrence."""
