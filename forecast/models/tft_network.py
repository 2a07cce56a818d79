"""pytorch-forecasting's Temporal Fusion Transformer, and a faster forward pass that uses the same weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from forecast.models.tft_layers import TftLayers
from forecast.models.tft_selection import VariableSelector
from forecast.settings import Settings


class Inputs(NamedTuple):
    """One tensor for each of the network's three groups of variables."""

    static: Tensor  # (batch, variables)
    past: Tensor  # (batch, encoder steps, variables)
    future: Tensor  # (batch, decoder steps, variables)


class Outputs(NamedTuple):
    """The result of a forward pass."""

    prediction: Tensor  # (batch, decoder steps, outputs)
    attention: Tensor  # (batch, heads, decoder steps, encoder steps + decoder steps)


def build_network(
    static: Sequence[str], past: Sequence[str], future: Sequence[str], output_size: int, settings: Settings
) -> Any:
    """Build the seeded `TftLayers` for these variable names, on a CUDA device if one is available."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        network = TftLayers(static, past, future, output_size, settings)
    return network.to("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit PyTorch to one thread.

    The tensors are too small to benefit from more, and the result then does not depend on the number of cores.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def build_selectors(network: Any) -> list[VariableSelector]:
    """Build the static, encoder and decoder variable selectors from the current weights of `network`."""
    layers = network.static_variable_selection, network.encoder_variable_selection, network.decoder_variable_selection
    return [VariableSelector(layer) for layer in layers]


def collect_parameters(network: Any, selectors: list[VariableSelector]) -> nn.ParameterList:
    """Return the parameters that `run_forward_pass` reads, each once."""
    replaced = {source for selector in selectors for source in selector.list_source_parameters()}
    parameters = nn.ModuleList([network, *selectors]).parameters()
    return nn.ParameterList(parameter for parameter in parameters if parameter not in replaced)


def run_forward_pass(network: Any, selectors: list[VariableSelector], inputs: Inputs) -> Outputs:
    """Compute `TemporalFusionTransformer.forward` for windows of equal length, without packing or Python loops.

    Args:
        network: The result of `build_network`.
        selectors: The result of `build_selectors`.
        inputs: A batch of windows.
    """
    select_static, select_past, select_future = selectors
    static = select_static(inputs.static[:, None], None)
    context = network.static_context_variable_selection(static)
    past = select_past(inputs.past, context)
    future = select_future(inputs.future, context)

    hidden = network.static_context_initial_hidden_lstm(static).transpose(0, 1).contiguous()
    cell = network.static_context_initial_cell_lstm(static).transpose(0, 1).contiguous()
    encoded, hidden, cell = _apply_lstm(network.lstm_encoder, past, hidden, cell)
    decoded, _, _ = _apply_lstm(network.lstm_decoder, future, hidden, cell)
    gated = network.post_lstm_gate_encoder(torch.cat([encoded, decoded], dim=1))  # the decoder shares these layers
    lstm_output = network.post_lstm_add_norm_encoder(gated, torch.cat([past, future], dim=1))

    enriched = network.static_enrichment(lstm_output, network.static_context_enrichment(static))
    past_steps = past.shape[1]
    attended, attention = _apply_attention(network.multihead_attn, enriched, past_steps)
    output = network.pos_wise_ff(network.post_attn_gate_norm(attended, enriched[:, past_steps:]))
    prediction = network.output_layer(network.pre_output_gate_norm(output, lstm_output[:, past_steps:]))
    return Outputs(prediction, attention)


def _apply_lstm(layer: nn.LSTM, sequence: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    weights: list[Tensor] = list(layer.parameters())
    if sequence.is_cuda:  # cuDNN requires the weights at the start of a buffer, and training keeps them in a larger one
        parts = nn.utils.parameters_to_vector(weights).split([weight.numel() for weight in weights])
        weights = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
    return torch.lstm(
        sequence,
        (hidden, cell),
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        batch_first=True,
    )


def _apply_attention(layer: Any, sequence: Tensor, past_steps: int) -> tuple[Tensor, Tensor]:
    queries = torch.stack([head(sequence[:, past_steps:]) for head in layer.q_layers], dim=1)
    keys = torch.stack([head(sequence) for head in layer.k_layers], dim=1)
    causal_mask = sequence.new_full((queries.shape[2], keys.shape[2]), layer.mask_bias).triu(past_steps)
    attention = torch.softmax(queries @ keys.mT / layer.d_k**0.5 + causal_mask, dim=-1)
    return layer.w_h(attention.mean(dim=1) @ layer.v_layer(sequence)), attention
