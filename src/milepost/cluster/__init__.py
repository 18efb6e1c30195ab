"""Workers on a job's nodes. Ray places and connects plain objects, and holds no logic."""
