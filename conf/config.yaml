# docs/configuration.md explains every key.
defaults:
  - _self_
  - known_routers
  - verb: null  # A verb's own defaults come before any preset.
  - pool: qwen2.5
  - from_run: null
  - experiment: null
  - cluster: null
  - override hydra/job_logging: disrouter
  - override hydra/help: disrouter

alpha: [0.2, 0.5, 0.8]
budget: null  # mean costs not to exceed
keep: null  # shares of the most accurate member's accuracy to retain
target_confidence: 0.9  # the probability with which budget and keep should hold
safeguard: true  # with little evidence, stay with the best single model
fit_repeats: 8  # refits on resampled rows, which intervals and marks then cover
cost_by: fixed
member_worth: true
utility: paper
prompt: cot
routers: [disrouter_calibrated, disrouter_mesh, disrouter_peek, disrouter_rl, disrouter_sft, routellm,
          frugalgpt, automix, forc, graphrouter, knn, oracle, best_single, best_per_benchmark, smallest,
          largest, random]
objective: null  # the router whose utility a tuner such as Optuna gets
rule: fitted
gamma: 0.5
benchmarks: null  # the ten; with data.file or tasks of your own, those alone
reference: null  # a member whose answers stand in for golds
seed: 0
control: true

task: {}  # your own benchmarks, and changes to the built-in ones
judge:  # for tasks of the kind `judge`
  model: null
  revision: null
  server: null
agent:  # your own kinds, and arguments for the packaged ones
  sft:
    scenarios: null  # a list of {name, alpha, advice}; the paper's three
  rl:
    scenarios: null  # those of sft

data:
  root: null
  file: null
  seed: 0
  train_size: 1500
  calibration_size: 300
  eval_size: null
  forced_size: 200

generation:
  max_new_tokens: 512
  direct_max_new_tokens: 24
  follow_up: true
  follow_up_tokens: 16
labels:
  samples: 10
  temperature: 0.7
lora:
  rank: 8
  layers: decoder
  target_modules: null  # every linear layer but the output head
  alpha: null  # twice the rank
  dropout: 0.0
sft:
  examples: 10000
  batch_size: 16
  learning_rate: 2e-4
rl:
  examples: 10000
  batch_size: 16
  learning_rate: 2e-5
  rollouts: null  # both verdicts, weighted by their probabilities
  kl: 0.02
calibrated:
  epochs: 2
  batch_size: 16
  learning_rate: 5e-5
training:
  checkpoint_every: 20
  gradient_checkpointing: null  # only where the activations would not fit
scorer:
  model: distilbert/distilbert-base-uncased
  trained_layers: 6
  max_tokens: 256
  epochs: 3
  batch_size: 16
  learning_rate: 3e-5

engine:
  backend: transformers
  vllm: {}  # arguments for vllm.LLM, such as tensor_parallel_size
  device: auto
  dtype: auto
  max_prompt_tokens: null  # the model's own context
  batch_tokens: null  # from the memory at hand
store:
  dir: store
  encoder_states: true
tracking:
  uri: null  # $MLFLOW_TRACKING_URI, or sqlite:///mlruns/mlflow.db
  experiment: null  # $MLFLOW_EXPERIMENT_NAME, or disrouter
  child_metrics: all  # or overall, which logs faster

# For `disrouter train`.
model: null
revision: null
server: null
method: calibrated
chat_template_kwargs: null

# For `disrouter replay`.
table: null
costs: null
out_of_domain: null
lm_eval_filter: null  # where a task's filters disagree; for a recorded member too

# For `disrouter mirror`.
dir: null

# Names the output folder and tags the runs. The command line makes it unique.
launch: ${now:%Y-%m-%d_%H-%M-%S}

hydra:
  job:
    name: disrouter
  run:
    dir: outputs/${launch}
  sweep:
    dir: multirun/${launch}
