# @package _global_
# Jobs as Ray tasks. Set RAY_ADDRESS to join a cluster; without it, Ray starts on this machine.
defaults:
  - override /hydra/launcher: ray

hydra:
  sweep:
    dir: ${hydra.runtime.cwd}/multirun/${launch}  # Workers start in the cluster's folder.
  launcher:
    ray:
      init:
        include_dashboard: false
        object_store_memory: null  # The launcher would set one, and Ray then refuses to join.
      remote:
        num_cpus: 1
        num_gpus: ${gpus_for_a_job:}  # 1 if the machine that launches has a GPU
        max_calls: 1  # A new process for each job gives its GPU memory back.
