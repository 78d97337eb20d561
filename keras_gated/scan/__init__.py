"""The time loop, its reverse, and masks."""
