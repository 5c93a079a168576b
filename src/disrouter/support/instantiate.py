"""Builds the routers and agents that a config names by `_target_`."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import get_class, instantiate
from pydantic import ValidationError

from disrouter.config import describe_problems
from disrouter.errors import DisrouterError, InputError, first_line

Built = TypeVar("Built")


def instantiate_as(
    key: str, spec: Mapping[str, Any], base: type[Built], stored: bool = False
) -> Built:
    """Builds the subclass of `base` that `spec` names. `key` is the spec's place in the config.

    A `stored` spec may be someone else's, so it can call nothing but a subclass of `base`.
    """
    package = base.__module__.removesuffix(".base")
    wrong_type = InputError(f"{key}._target_ must name a subclass of {package}.{base.__name__}.")
    try:
        if stored and not issubclass(get_class(spec["_target_"]), base):
            raise wrong_type
        if stored and json.dumps(spec).count('"_target_"') > 1:
            raise InputError(f"{key} has a _target_ among its arguments. Give it plain values.")
        built = instantiate(spec, _convert_="all")
    except InputError:
        raise
    except (InstantiationException, ImportError, ValueError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, ValidationError):
            raise InputError(describe_problems(cause, f"{key}.")) from None
        if isinstance(cause, DisrouterError):
            raise InputError(f"{key}: {cause}") from None
        fix = "Check its arguments and its code"
        if isinstance(cause, ImportError):
            fix = "Check its _target_, and that its module is installed or on PYTHONPATH"
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(
            f"Cannot build {key} ({type(cause).__name__}: {first_line(cause)}). {fix}."
        ) from error
    if not isinstance(built, base):
        raise wrong_type
    return built
