"""The layers of pytorch-forecasting's Temporal Fusion Transformer, without the training framework around them.

Importing the package loads Lightning, TorchMetrics and TorchDynamo, which doubles the import time of PyTorch and adds
a third to its memory. The module of the layers imports only PyTorch, so it is loaded by its path.
"""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from forecast.settings import Settings

_LAYER_MODULE_PATH = "models/temporal_fusion_transformer/sub_modules.py"


class TftLayers(nn.Module):
    """The submodules of a `TemporalFusionTransformer` with real-valued variables, one target and no dropout.

    The names and their order are those of that class, so the state dict and the seeded initial weights are the same.

    Args:
        static: The names of the static variables.
        past: The names of the encoder's variables.
        future: The names of the decoder's variables.
        output_size: The number of outputs at each decoder step.
        settings: Provides the layer sizes and the number of attention heads.
    """

    def __init__(
        self, static: Sequence[str], past: Sequence[str], future: Sequence[str], output_size: int, settings: Settings
    ) -> None:
        super().__init__()
        layers = _load_layer_module()
        size, embedding_size = settings.tft_hidden_size, settings.tft_hidden_continuous_size
        variables = dict.fromkeys([*static, *past, *future])
        prescalers = self.prescalers = nn.ModuleDict({name: nn.Linear(1, embedding_size) for name in variables})

        def build_selection(names: Sequence[str], context_size: int | None) -> nn.Module:
            selection: nn.Module = layers.VariableSelectionNetwork(
                dict.fromkeys(names, embedding_size),
                size,
                dropout=0.0,
                context_size=context_size,
                prescalers=prescalers,
            )
            return selection

        def build_grn(context_size: int | None = None) -> nn.Module:
            grn: nn.Module = layers.GatedResidualNetwork(size, size, size, dropout=0.0, context_size=context_size)
            return grn

        self.static_variable_selection = build_selection(static, None)
        self.encoder_variable_selection = build_selection(past, size)
        self.decoder_variable_selection = build_selection(future, size)
        self.static_context_variable_selection = build_grn()
        self.static_context_initial_hidden_lstm = build_grn()
        self.static_context_initial_cell_lstm = build_grn()
        self.static_context_enrichment = build_grn()
        self.lstm_encoder = nn.LSTM(size, size, batch_first=True)
        self.lstm_decoder = nn.LSTM(size, size, batch_first=True)
        self.post_lstm_gate_encoder = self.post_lstm_gate_decoder = layers.GatedLinearUnit(size)
        self.post_lstm_add_norm_encoder = self.post_lstm_add_norm_decoder = layers.AddNorm(size, trainable_add=False)
        self.static_enrichment = build_grn(size)
        self.multihead_attn = layers.InterpretableMultiHeadAttention(n_head=settings.tft_attention_heads, d_model=size)
        self.post_attn_gate_norm = layers.GateAddNorm(size)
        self.pos_wise_ff = build_grn()
        self.pre_output_gate_norm = layers.GateAddNorm(size)
        self.output_layer = nn.Linear(size, output_size)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.output_layer.weight.device


@cache
def _load_layer_module() -> ModuleType:
    package = find_spec("pytorch_forecasting")
    if not (package and package.origin):
        raise ModuleNotFoundError("No module named 'pytorch_forecasting'", name="pytorch_forecasting")
    spec = spec_from_file_location(f"{__name__}.sub_modules", Path(package.origin).parent / _LAYER_MODULE_PATH)
    assert spec
    assert spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
