"""From replies or a recorded table to scored routers and output files."""
