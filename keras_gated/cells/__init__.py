"""The gate equations, once a family, and what turns them into a step that a loop can run."""
