"""Runs a cell over time: one interface, three back ends, and the choice among them."""
