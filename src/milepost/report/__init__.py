"""What a reader gets from runs: scores, a page and a comparison."""
