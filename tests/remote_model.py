"""A pool member that lives behind a server, with its replies stored."""

from harness import compose

from disrouter.config import Member
from disrouter.engines.cached import CachedModel
from disrouter.engines.stats import RunStats
from disrouter.store import Store


def served(url, tmp_path, **options):
    member = Member(model="remote", cost=0.5, server={"url": url, **options})
    return CachedModel("far", member, compose().engine, Store(tmp_path), RunStats())
