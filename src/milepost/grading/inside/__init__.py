"""Programs whose text is run in the sandbox."""
