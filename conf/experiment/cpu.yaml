# @package _global_
# Flan-T5 small, base and large on samples of the ten benchmarks: about an hour on 2 cores.
defaults:
  - override /pool: flan_t5

prompt: direct
routers: [disrouter_calibrated, disrouter_rl, disrouter_sft, oracle, best_single, smallest, largest, random]
data: {train_size: 100, calibration_size: 50, eval_size: 100}
generation: {max_new_tokens: 160}
engine: {max_prompt_tokens: 384}
labels: {samples: 8}
sft: {examples: 1280, learning_rate: 1e-3}
rl: {examples: 384, learning_rate: 2e-4}
calibrated: {epochs: 1}
scorer: {trained_layers: 1, max_tokens: 96, epochs: 2, learning_rate: 1e-4}
