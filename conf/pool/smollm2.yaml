name: smollm2
use: null
members:
  s135m: {model: HuggingFaceTB/SmolLM2-135M-Instruct, cost: 0.1, parameters: 135e6}
  s360m: {model: HuggingFaceTB/SmolLM2-360M-Instruct, cost: 0.2, parameters: 362e6}
  s1_7b: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, cost: 0.9, parameters: 1711e6}
