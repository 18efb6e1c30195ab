"""The one loop of training, with its journal, saves and checks."""
