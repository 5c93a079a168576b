# The paper's pool. It gives the first and last costs; the middle three are inferred.
name: qwen2.5
use: null
members:
  q0_5b: {model: Qwen/Qwen2.5-0.5B-Instruct, cost: 0.1, parameters: 0.494e9}
  q1_5b: {model: Qwen/Qwen2.5-1.5B-Instruct, cost: 0.2, parameters: 1.54e9}
  q3b: {model: Qwen/Qwen2.5-3B-Instruct, cost: 0.4, parameters: 3.09e9}
  q7b: {model: Qwen/Qwen2.5-7B-Instruct, cost: 0.7, parameters: 7.62e9}
  q14b: {model: Qwen/Qwen2.5-14B-Instruct, cost: 0.9, parameters: 14.77e9}
