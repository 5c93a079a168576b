# @package _global_
# The cpu experiment with the five learned baselines, which need every model's answers to the
# training rows as well.
defaults:
  - cpu
  - _self_

routers: [disrouter_calibrated, disrouter_rl, disrouter_sft, routellm, frugalgpt, automix, forc,
          graphrouter, oracle, best_single, smallest, largest, random]
