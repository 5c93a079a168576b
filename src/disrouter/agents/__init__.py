"""Pool members as agents: their prompts, their stored replies and their verdicts."""
