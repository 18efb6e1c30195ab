"""Trying a recipe's whole chain on a shrunken copy of it."""
