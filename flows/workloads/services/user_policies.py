"""Loads the `user_policies` of `[services]`, whose signature depends on `hardware`."""

import inspect
from collections.abc import Callable
from typing import Any

from flows.errors import SettingError
from flows.plugins import load_plugin
from flows.workloads.services.config import ServicesSettings

_ARGUMENT_NAMES = {"commodity": ("pool",), "popcorns": ("job", "site")}


def load_user_policies(config: ServicesSettings) -> dict[str, Callable[..., Any]]:
    """Load each policy. Raise `InputError` if one fails to load, or does not accept the arguments of the hardware."""
    policies = {name: load_plugin(plugin, f"user_policies.{name}") for name, plugin in config.user_policies.items()}
    argument_names = _ARGUMENT_NAMES[config.selected_hardware]
    for policy in policies.values():
        if not _accepts_arguments(policy.function, len(argument_names)):
            raise SettingError(
                f'on hardware = "{config.selected_hardware}", a policy is called with ({", ".join(argument_names)}), '
                'which this one does not accept. A scaling policy takes (pool) and needs hardware = "commodity"; a '
                'placement policy takes (job, site) and needs hardware = "popcorns".',
                setting=policy.setting,
            )
    return {**policies}


def _accepts_arguments(function: Callable[..., Any], argument_count: int) -> bool:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except TypeError, ValueError, NameError:  # a built-in function, or an annotation that cannot be evaluated
        return True
    try:
        signature.bind(*[None] * argument_count)
    except TypeError:
        return False
    return True
