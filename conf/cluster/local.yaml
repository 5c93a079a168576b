# @package _global_
# Jobs on this machine, through submitit. A run's members get a card each; a sweep's jobs take turns.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 1440
