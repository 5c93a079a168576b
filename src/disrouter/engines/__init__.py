"""What turns prompts into replies: a model in this process, or a server."""

from disrouter.engines.base import Engine as Engine
