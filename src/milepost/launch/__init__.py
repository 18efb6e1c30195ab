"""Starting a command on a site's nodes, through Slurm or ssh, and restarting it when it fails or stalls."""
