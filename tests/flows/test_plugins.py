"""The cache and served runs recognize a plug-in by its type, in any section."""

from pathlib import Path

import pytest

from flows import InputError, steps
from flows.orchestration.cache_keys import compute_cache_key
from flows.orchestration.served_parameters import AllowedSources
from flows.plugins import UserPlugins, load_plugins
from simcore.frozen import Frozen


class InnerSettings(Frozen):
    any_key: UserPlugins = {}


class OuterSettings(Frozen):
    inner: InnerSettings = InnerSettings()


@pytest.mark.parametrize("plugin", [len, "policy.py:decide"])
def test_nested_plugin_is_neither_cached_nor_served(plugin):
    settings = OuterSettings(inner={"any_key": {"mine": plugin}})
    assert compute_cache_key(steps.forecast_load, [OuterSettings()])
    assert compute_cache_key(steps.forecast_load, [settings]) is None
    AllowedSources(Path("site.toml"), [settings], []).check_settings([settings])
    with pytest.raises(InputError, match="A served flow reads only"):
        AllowedSources(Path("site.toml"), [OuterSettings()], []).check_settings([settings])


def test_errors_name_the_policy(tmp_path):
    (tmp_path / "policy.py").write_text("def decide(value):\n    return 1 / value\n")
    settings = InnerSettings(any_key={"file": f"{tmp_path}/policy.py:decide", "passed": lambda value: 1 / value})
    policies = load_plugins(settings.any_key)
    assert [policy(4) for policy in policies.values()] == [0.25, 0.25]
    with pytest.raises(InputError, match=r"policy\.py, line 2: ZeroDivisionError.* Correct user_policies\.file\."):
        policies["file"](0)
    with pytest.raises(ZeroDivisionError, match=r"Raised by user_policies\.passed\."):
        policies["passed"](0)


def test_syntax_error_is_located_in_the_plugin_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "broken_module.py").write_text("\n" * 8 + "value = = 1\n")
    (tmp_path / "policy.py").write_text("import math\nimport broken_module\n")
    for name, line in [("policy", 2), ("broken_module", 9)]:
        with pytest.raises(InputError, match=rf"{name}\.py, line {line}: SyntaxError"):
            load_plugins(InnerSettings(any_key={"mine": f"{tmp_path}/{name}.py:decide"}).any_key)
