import pickle

import numpy as np
import pandas as pd
import pytest
import whole_site
from scipy import stats

from flows import InputError
from flows.site.site_file import read_site
from flows.sweep.intervals import compare_groups
from flows.sweep.scenarios import build_scenarios, parse_vary


@pytest.fixture
def scenarios(tmp_path):
    (tmp_path / "site.toml").write_text('[services]\nscale = 1\n[[services.service]]\nname = "shop"\n')
    return lambda *options: build_scenarios(tmp_path / "site.toml", parse_vary(options))


def test_values_parse_as_toml_or_text():
    parsed = parse_vary(["a.b= 1, 2.5,true,5min,my cap.csv", "a.c=[1,2],{x=1,y=2},'p,q'"])
    assert parsed == {"a.b": [1, 2.5, True, "5min", "my cap.csv"], "a.c": [[1, 2], {"x": 1, "y": 2}, "p,q"]}


def test_scenarios_cover_all_combinations(scenarios):
    result = scenarios("services.service.shop.scale=1,2", "power.pue=1.1,1.2")
    assert [item.label for item in result] == [f"scale={scale}, pue={pue}" for scale in (1, 2) for pue in (1.1, 1.2)]
    services = {"scale": 1, "service": [{"name": "shop", "scale": 2}]}
    assert result[2].tables == {"services": services, "power": {"pue": 1.1}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["services.scale"], "a value is missing"),
        (["scale=1"], "name a section"),
        (["seed=1,2"], "Set seeds"),
        (["power.cap_w=40,000"], "thousands mark"),
        (["power.cap_w=1,1"], "only once"),
        (["a.b=1", "a.b=2"], "given twice"),
        (["a.b={c=1}", "a.b.c=2"], "lies within a.b"),
        (["services.scale.x=1"], "holds one value"),
        (["services.service.mail.scale=1"], "one of: 1, shop"),
        ([f"a.k{key}=1,2" for key in range(40)], "the limit is 1,000"),
    ],
)
def test_invalid_vary_option_is_rejected(scenarios, options, message):
    with pytest.raises(InputError, match=message):
        scenarios(*options)


def test_site_can_be_pickled(tmp_path):
    site = read_site(whole_site.write_site(tmp_path))
    assert pickle.loads(pickle.dumps(site)) == site


def test_intervals_match_scipy():
    first, second = np.random.default_rng(0).normal([[10], [12]], 1, (2, 6))
    rows = [("m", name, *item) for name, run in [("a", first), ("b", second[:5])] for item in enumerate(run)]
    result = compare_groups(pd.DataFrame(rows, columns=["measure", "name", "seed", "value"]), ["measure"], "name").iloc[
        1
    ]
    assert (result["low"], result["high"]) == pytest.approx(stats.ttest_1samp(second[:5], 0).confidence_interval())
    paired = stats.ttest_rel(second[:5], first[:5]).confidence_interval()
    assert (result["change_low"], result["change_high"], result["pairs"]) == pytest.approx((*paired, 5))
