defaults:
  - default

template: |
  usage: disrouter run|plan|train|replay|mirror [-m] [--config-dir FOLDER] [key=value ...]

    disrouter run experiment=demo
    disrouter run -m experiment=cpu data.root=MIRROR alpha=0.2,0.5,0.8
    disrouter run from_run=MLFLOW_RUN_ID seed=1
    disrouter plan experiment=cpu data.root=MIRROR
    disrouter mirror dir=MIRROR experiment=cpu
    disrouter train model=ID_OR_FOLDER method=calibrated
    disrouter replay table=FILE 'costs={a:0.1,b:0.9}'

  Presets, chosen as group=name:

  $APP_CONFIG_GROUPS
  Settings, changed as key.subkey=value (docs/configuration.md explains them):

  $CONFIG
