version: 1
formatters:
  brief:
    format: "%(asctime)s %(levelname)-7s %(message)s"
    datefmt: "%H:%M:%S"
handlers:
  console:
    class: logging.StreamHandler
    formatter: brief
    stream: ext://sys.stderr
  file:
    class: logging.FileHandler
    formatter: brief
    encoding: utf-8
    filename: ${hydra.runtime.output_dir}/${hydra.job.name}.log
root:
  level: WARNING
  handlers: [console, file]
loggers:
  disrouter:
    level: INFO
disable_existing_loggers: false
