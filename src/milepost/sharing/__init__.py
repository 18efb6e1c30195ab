"""A run in other people's hands: `bundle`, `reproduce` and `publish`."""
