defaults:
  - default

template: |
  usage: disrouter replay [-m] table=PATH ['costs={a:0.1,b:0.9}'] [key=value ...]

  Fits and scores routers on recorded outcomes. docs/replay.md gives the layouts that it reads.

  Settings, changed as key.subkey=value (docs/configuration.md explains them):

  $CONFIG
