"""Labels, the one optimiser loop, and objectives for it. Nothing here knows a kind of agent."""
