# What each name in `routers` builds. Any other kind of agent is there too, as disrouter_NAME.
router:
  disrouter_calibrated:
    _target_: disrouter.routers.self_routing.SelfRouter
    rule: ${rule}
    gamma: ${gamma}
  disrouter_mesh:
    _target_: disrouter.routers.mesh.Mesh
    least_gain: 0.0005
  disrouter_relay:
    _target_: disrouter.routers.relay.Relay
  disrouter_local:  # The calibrated agent under the paper's threshold.
    _target_: disrouter.routers.self_routing.SelfRouter
    rule: local
    gamma: ${gamma}
  disrouter_charged:  # The same agent, paying for its verdict as AutoMix does for its check.
    _target_: disrouter.routers.self_routing.SelfRouter
    verdict_cost: 1
  disrouter_rl:
    _target_: disrouter.routers.self_routing.SelfRouter
    method: rl
  disrouter_sft:
    _target_: disrouter.routers.self_routing.SelfRouter
    method: sft
  routellm:
    _target_: disrouter.routers.baselines.routellm.RouteLlm
    encoder: sentence-transformers/all-MiniLM-L6-v2
    width: 128
  frugalgpt:
    _target_: disrouter.routers.baselines.frugalgpt.FrugalGpt
    scorer: ${scorer}
  automix:
    _target_: disrouter.routers.baselines.automix.AutoMix
    bins: 5
  automix_free_check:
    _target_: disrouter.routers.baselines.automix.AutoMix
    bins: ${router.automix.bins}
    free_check: true
  knn:
    _target_: disrouter.routers.baselines.knn.Knn
    encoder: sentence-transformers/all-MiniLM-L6-v2
  cluster:
    _target_: disrouter.routers.baselines.cluster.Cluster
    encoder: sentence-transformers/all-MiniLM-L6-v2
    clusters: 25
  prefill:
    _target_: disrouter.routers.baselines.prefill.Prefill
    encoder: HuggingFaceTB/SmolLM2-135M-Instruct
  forc:
    _target_: disrouter.routers.baselines.forc.Forc
    scorer: ${scorer}
  graphrouter:
    _target_: disrouter.routers.baselines.graphrouter.GraphRouter
    encoder: sentence-transformers/all-MiniLM-L6-v2
    width: 32
    epochs: 300
  oracle:
    _target_: disrouter.routers.simple.Oracle
  best_single:
    _target_: disrouter.routers.simple.BestSingle
  best_per_benchmark:
    _target_: disrouter.routers.simple.BestPerBenchmark
  smallest:
    _target_: disrouter.routers.simple.Smallest
  largest:
    _target_: disrouter.routers.simple.Largest
  random:
    _target_: disrouter.routers.simple.Uniform
