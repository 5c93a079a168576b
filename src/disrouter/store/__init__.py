"""Replies, adapters and fitted routers, each under a key of all that determines it."""

from disrouter.store.store import Store as Store
