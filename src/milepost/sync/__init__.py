"""Weight sync: keeping the engines' weights those of the trainer."""
