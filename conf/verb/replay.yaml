# @package _global_
routers: [disrouter_calibrated, disrouter_mesh, oracle, best_single, best_per_benchmark, smallest, largest, random]
