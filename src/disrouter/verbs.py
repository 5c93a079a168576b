"""Which settings each verb reads."""

_ROUTING = (
    "alpha budget keep target_confidence safeguard fit_repeats cost_by member_worth utility "
    "routers objective rule gamma router scorer pool.use"
)
_ANY_JOB = "seed data.seed engine.device engine.dtype store.dir tracking launch lm_eval_filter"
_AGENTS = (
    "prompt benchmarks task judge agent control gamma data generation labels lora sft rl "
    "calibrated reference training engine store"
)
_RUN = f"{_ROUTING} {_ANY_JOB} {_AGENTS} pool"
_READ = {
    "run": _RUN,
    "plan": _RUN,
    "mirror": f"{_RUN} dir",
    "train": f"{_ANY_JOB} {_AGENTS} pool.name pool.members model revision server method "
    "chat_template_kwargs",
    "replay": f"{_ROUTING} {_ANY_JOB} table costs out_of_domain task",
}
# Keys that belong to one verb. Giving them to another is an error, not just a warning.
OWN_KEYS = {
    "train": ("model", "revision", "server", "chat_template_kwargs"),
    "replay": ("table", "costs", "out_of_domain"),
    "mirror": ("dir",),
}


def reads(verb: str, key: str) -> bool:
    """Whether the verb reads this key, or any key under it."""
    return any(
        f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in _READ[verb].split()
    )
