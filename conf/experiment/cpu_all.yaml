# @package _global_
# The cpu experiment with more routers, such as the mesh and the learned baselines. The baselines
# need each model's answers to the training rows as well, and tune their full encoders.
defaults:
  - cpu
  - _self_

routers: [disrouter_calibrated, disrouter_mesh, disrouter_local, disrouter_charged, disrouter_rl,
          disrouter_sft, routellm, frugalgpt, automix, automix_free_check, forc, graphrouter, knn,
          oracle, best_single, best_per_benchmark, smallest, largest, random]
scorer: {trained_layers: 6, max_tokens: 256, epochs: 3, learning_rate: 3e-5}
