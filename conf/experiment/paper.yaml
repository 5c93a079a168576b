# @package _global_
# The paper's pool and ten benchmarks, which are also the defaults. Needs a 40 GB GPU or more.
defaults:
  - override /pool: qwen2.5

prompt: cot
