# Your cluster. docs/slurm.md explains these and further keys. For GPUs, set python or container.
account:
gpu_partition:
cpu_partition:
gpu_type:                 # h100, as in --gres=gpu:h100:8
gpus_per_node:            # 8. With these three and gpu_type, a dry run refuses what cannot work here
gpu_memory_gb:            # 80, as in the GPU's name
host_memory_gb:           # 1000, of a node with GPUs
time_limit_minutes: 1440  # a longer run saves and requeues itself
save_minutes: 30          # time for one step and one save, before that limit
max_nodes:
interface:                # ib0; by default that of the host name's address
setup:                    # [module load gcc]; shell lines for each node that trains or evaluates
environment:
  WANDB_MODE: offline     # remove this if compute nodes reach the internet
python:                   # .venv-gpu/bin/python, from `make env-gpu`; by default Snakemake's own
container:                # [apptainer, exec, --nv, --bind, /shared, milepost.sif]
