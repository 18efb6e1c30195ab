"""Tools: describing them to a model, reading its calls, and running those."""
