"""Looking after a folder of results: `status`, `verify` and `clean`."""
