# @package _global_
# Every job at once on this machine, through submitit: a rehearsal for Slurm.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 1440
