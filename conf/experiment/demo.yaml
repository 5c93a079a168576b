# @package _global_
# Flan-T5 small and base on the built-in synthetic tasks: a few minutes on 2 cores, with no data.
defaults:
  - override /pool: flan_t5

pool:
  use: [small, base]
prompt: direct
benchmarks: [synthetic_numbers, synthetic_options, synthetic_passages]
routers: [disrouter_calibrated, disrouter_rl, disrouter_sft, oracle, best_single, smallest, largest, random]
data: {train_size: 150, calibration_size: 80, eval_size: 80}
labels: {samples: 8}
sft: {examples: 1600, learning_rate: 1e-3}
rl: {examples: 256, learning_rate: 2e-4}
calibrated: {epochs: 1}
