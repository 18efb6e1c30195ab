"""What Snakemake needs: the runs behind a target, where their jobs go, and what is printed at the end."""
