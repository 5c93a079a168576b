defaults:
  - config
  - _self_
  - override hydra/help: replay

routers: [disrouter_calibrated, oracle, best_single, smallest, largest, random]
