"""A run's chain of steps: what each needs, where its result lives, and carrying it out."""
