# @package _global_
# Granite 4.0 350M before SmolLM2 1.7B, with a short chain of thought, on samples of GSM8K and ARC.
# Costs are proportional to size. It takes about two hours on 2 cores, and 17 GB of memory.
defaults:
  - override /pool: granite_smollm2

benchmarks: [gsm8k, arc]
routers: [disrouter_probe, disrouter_early_exit, disrouter_logprob, probe_mesh, oracle, best_single,
          best_per_benchmark, smallest, largest, random]
router:
  probe_mesh: {_target_: disrouter.routers.mesh.Mesh, method: probe}
task:
  gsm8k:
    instruction: >-
      Reason step by step in at most three short sentences. Then end with "Answer:" and a number.
  arc:
    instruction: >-
      Explain your reasoning in two or three sentences before you choose.
      Finish with "Answer:" and the letter of the right option.
data: {train_size: 350, calibration_size: 80, eval_size: 300}
generation: {max_new_tokens: 256, follow_up_tokens: 12}
engine: {batch_tokens: 24576}
