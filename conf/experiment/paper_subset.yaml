# @package _global_
# The paper's three agents, with no retraining: after experiment=paper, the store has their adapters.
defaults:
  - paper
  - _self_

pool:
  use: [q1_5b, q3b, q14b]
