"""A pool's members, and the stages that run their models: label, train and infer."""
