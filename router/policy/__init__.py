"""Choosing a rank for a request."""

import inspect
import pkgutil

import msgspec

from kvevents.errors import KVEventsError
from kvevents.router.clock import Clock
from kvevents.router.policy import baselines
from kvevents.router.policy.base import Policy, Request
from kvevents.router.policy.default import DefaultPolicy
from kvevents.router.pool import Pool
from kvevents.router.rank import Books

__all__ = ["POLICIES", "Books", "Clock", "Policy", "PolicyError", "Pool", "Request", "make_policy"]

POLICIES: dict[str, type[Policy]] = {
    "default": DefaultPolicy,
    "round-robin": baselines.RoundRobin,
    "least-loaded": baselines.LeastLoaded,
    "cache-aware": baselines.CacheAware,
    "dynamo": baselines.Dynamo,
    "llm-d": baselines.LlmD,
    "llm-d-weighted": baselines.LlmDWeighted,
    "lmetric": baselines.LMetric,
}


class PolicyError(KVEventsError, ValueError):
    """There is no such policy, or it has no such setting."""


def make_policy(spec: Policy | str) -> Policy:
    """From `NAME` or `NAME:KNOB=VALUE,...`. A name with a dot is a class to import.

    To have knobs, the class must be a dataclass.
    """
    if isinstance(spec, Policy):
        return spec
    if not isinstance(spec, str):
        raise PolicyError(f"a policy is a name or an instance of Policy, not {spec!r}")
    name, _, settings = spec.partition(":")
    kind = _class_named(name)
    knobs = dict(setting.partition("=")[::2] for setting in settings.split(",") if setting)
    if not knobs:
        return kind()
    known = list(inspect.signature(kind).parameters)
    if unknown := knobs.keys() - set(known):
        offered = ", ".join(known) or "none"
        raise PolicyError(f"policy {name} has no setting {min(unknown)!r}; it has {offered}")
    try:
        return msgspec.convert(knobs, kind, strict=False)
    except msgspec.ValidationError as error:
        raise PolicyError(f"bad setting in policy {spec!r}: {error}") from None


def _class_named(name: str) -> type[Policy]:
    if name in POLICIES:
        return POLICIES[name]
    if "." not in name:
        raise PolicyError(f"there is no policy {name!r}; choose from {', '.join(POLICIES)}")
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise PolicyError(f"cannot import policy {name!r}: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, Policy)):
        raise PolicyError(f"{name!r} is not a subclass of Policy")
    return kind
