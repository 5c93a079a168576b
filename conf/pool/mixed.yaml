# Costs are proportional to size, with the largest at 0.9.
name: mixed
use: null
members:
  small: {model: google/flan-t5-small, cost: 0.04, parameters: 77e6}
  s135m: {model: HuggingFaceTB/SmolLM2-135M-Instruct, cost: 0.07, parameters: 135e6}
  base: {model: google/flan-t5-base, cost: 0.13, parameters: 248e6}
  s360m: {model: HuggingFaceTB/SmolLM2-360M-Instruct, cost: 0.19, parameters: 362e6}
  large: {model: google/flan-t5-large, cost: 0.41, parameters: 783e6}
  s1_7b: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, cost: 0.9, parameters: 1711e6}
