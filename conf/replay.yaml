defaults:
  - config
  - _self_

routers: [disrouter_calibrated, oracle, best_single, smallest, largest, random]
