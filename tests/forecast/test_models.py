"""The optimized implementations, compared with the library code that they replace."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingRegressor

from forecast import QUANTILES, Settings
from forecast.models.boosting import Boosting
from forecast.models.tft_network import Inputs, build_network, build_selectors, run_forward_pass


def test_package_import_does_not_load_model_libraries():
    code = "import sys, forecast; print(*{'torch', 'sklearn', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_copied_trees_match_scikit_learn():
    rng = np.random.default_rng(0)
    rows, test_rows = rng.normal(size=(2, 300, 4))
    regressors = [
        HistGradientBoostingRegressor(loss="quantile", quantile=level, max_iter=5).fit(rows, rows[:, 0] * rows[:, 1])
        for level in QUANTILES
    ]
    expected = np.column_stack([regressor.predict(test_rows) for regressor in regressors])
    assert_allclose(Boosting.copy_regressors(regressors).evaluate_trees(test_rows), expected)


@pytest.mark.filterwarnings("ignore:Attribute .* is an instance of `nn.Module`")
def test_initial_weights_and_forward_pass_match_pytorch_forecasting():
    from pytorch_forecasting import TemporalFusionTransformer

    layers = build_network(["a", "b"], ["c", "d", "e"], ["f", "g"], 3, Settings(seed=5)).cpu().eval()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(5)
        network = TemporalFusionTransformer(
            hidden_size=16,
            hidden_continuous_size=8,
            attention_head_size=2,
            dropout=0.0,
            output_size=3,
            static_reals=["a", "b"],
            time_varying_reals_encoder=["c", "d", "e"],
            time_varying_reals_decoder=["f", "g"],
            x_reals=[*"abcdefg"],
        ).eval()
    torch.testing.assert_close(layers.state_dict(), network.state_dict(), atol=0, rtol=0)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in network.parameters():  # perturbs the norms and gates from their neutral initial values
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    layers.load_state_dict(network.state_dict())
    values = torch.randn(5, 10, 7, generator=generator)
    past, future = values[:, :6], values[:, 6:]
    network.output_transformer = lambda output: output["prediction"]  # a dataset would supply this
    expected = network(
        {
            "encoder_cont": past,
            "decoder_cont": future,
            "encoder_cat": past[..., :0].long(),
            "decoder_cat": future[..., :0].long(),
            "encoder_lengths": torch.full((5,), 6),
            "decoder_lengths": torch.full((5,), 4),
            "target_scale": None,
        }
    )
    actual = run_forward_pass(layers, build_selectors(layers), Inputs(past[:, 0, :2], past[..., 2:5], future[..., 5:]))
    torch.testing.assert_close(actual.prediction, expected.prediction, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        actual.attention[..., :6].transpose(1, 2), expected.encoder_attention, atol=1e-4, rtol=1e-4
    )


def test_attention_is_normalized_over_lags_and_used_inputs(trained_forecaster, wave):
    attention = trained_forecaster.attention(wave, np.arange(2000, 2100))
    assert attention.by_lag.shape == (24,)
    assert attention.by_lag.sum() == pytest.approx(1)
    assert sum(attention.inputs.values()) == pytest.approx(1, abs=1e-5)
    assert "usual change by day" in attention.inputs
    assert "usual change by minute" not in attention.inputs
