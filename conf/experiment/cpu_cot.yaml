# @package _global_
# SmolLM2 135M, 360M and 1.7B with chain of thought, on small samples of the ten benchmarks: a few
# core-hours. Add engine.dtype=bfloat16 on a CPU that has bf16 units.
defaults:
  - override /pool: smollm2

routers: [disrouter_calibrated, disrouter_rl, disrouter_sft, oracle, best_single, smallest, largest, random]
control: false
data: {train_size: 10, calibration_size: 8, eval_size: 10, forced_size: 2}
generation: {max_new_tokens: 192}
engine: {max_prompt_tokens: 448, batch_tokens: 24576}
labels: {samples: 4}
sft: {examples: 160, batch_size: 4, learning_rate: 5e-4}
rl: {examples: 48, batch_size: 8, learning_rate: 1e-4}
calibrated: {epochs: 1}
training: {checkpoint_every: 2}
