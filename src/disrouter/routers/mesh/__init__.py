"""DiSRouter beyond a chain: a query goes to whichever member is worth asking next."""

from disrouter.routers.mesh.router import Mesh

__all__ = ["Mesh"]
