"""The published routers that DiSRouter is compared with, a file each, and what they share."""
