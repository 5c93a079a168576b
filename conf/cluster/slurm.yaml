# @package _global_
# Jobs as a Slurm array. Add hydra.launcher.partition=NAME.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    gpus_per_node: 1
    cpus_per_task: 8
    mem_gb: 64
    timeout_min: 1440
    max_num_timeout: 10  # A job that runs out of time is queued again and resumes from the store.
