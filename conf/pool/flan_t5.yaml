name: flan_t5
use: null
members:
  small: {model: google/flan-t5-small, cost: 0.1, parameters: 77e6}
  base: {model: google/flan-t5-base, cost: 0.3, parameters: 248e6}
  large: {model: google/flan-t5-large, cost: 0.9, parameters: 783e6}
