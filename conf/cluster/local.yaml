# @package _global_
# Every job at once on this machine, through submitit: a trial before Slurm. They take turns on its GPU.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 1440
