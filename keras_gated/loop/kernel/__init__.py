"""A cell's loop as machine code, generated from its own `step`. docs/architecture.md follows it through."""
