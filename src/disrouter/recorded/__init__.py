"""Recorded tables of outcomes, as evidence on which routers are fitted with no pool model."""
