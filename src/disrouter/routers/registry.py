"""Builds the routers that a config names."""

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pydantic import ValidationError

from disrouter.config import Settings, describe_problems
from disrouter.errors import DisrouterError, InputError, first_line
from disrouter.routers.base import Router

NEEDS = {"train", "calibration", "questions", "responses", "confidence", "sft", "rl", "self_check"}


def build_routers(settings: Settings) -> dict[str, Router]:
    return {name: _build(name, settings) for name in settings.routers}


def _build(name: str, settings: Settings) -> Router:
    try:
        router = instantiate(settings.router[name], _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ or error
        if isinstance(cause, ValidationError):
            raise InputError(describe_problems(cause, f"router.{name}.")) from None
        if isinstance(cause, DisrouterError):
            raise InputError(f"router.{name}: {cause}") from None
        raise InputError(
            f"Cannot build router.{name} ({first_line(cause)}). Check its _target_ and arguments, "
            "and that its module is installed or on PYTHONPATH."
        ) from error
    if not isinstance(router, Router):
        raise InputError(
            f"router.{name}._target_ must name a subclass of disrouter.routers.Router."
        )
    if unknown := set(router.needs) - NEEDS:
        raise InputError(f"{name} needs {min(unknown)!r}. Choose from {', '.join(sorted(NEEDS))}.")
    return router
