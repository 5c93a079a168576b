"""Labelling, and the three ways to train an agent."""
