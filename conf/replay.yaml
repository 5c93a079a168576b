defaults:
  - config
  - _self_
  - override verb: replay
  - override hydra/help: replay
