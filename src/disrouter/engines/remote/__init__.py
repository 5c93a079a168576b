"""Members on an OpenAI-compatible server: their engine, its clients, and servers' dialects."""
