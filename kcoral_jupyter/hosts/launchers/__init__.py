"""Ways to start or reach a server: in this process's tree, over TCP, through ssh or Slurm."""
