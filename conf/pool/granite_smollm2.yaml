# Costs are proportional to size, with the largest at 0.9.
name: granite_smollm2
use: null
members:
  g350m: {model: ibm-granite/granite-4.0-350m, cost: 0.19, parameters: 352e6}
  s1_7b: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, cost: 0.9, parameters: 1711e6}
