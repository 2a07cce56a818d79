"""The TFT's variable selection, with the per-variable networks batched into single tensor operations."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class VariableSelector(nn.Module):
    """An equivalent of pytorch-forecasting's `VariableSelectionNetwork`.

    It stacks a copy of the per-variable weights of `network`, and training updates that copy. Activations have shape
    (variables, channels, rows). Each variable is a scalar x, so a chain of affine layers that starts at it is folded
    into one matrix that multiplies (x, 1).
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        grns = list(network.single_variable_grns.values())  # gated residual networks
        resamplers = [grn.resample_norm for grn in grns]
        layers = {
            "embedding": [network.prescalers[name] for name in network.input_sizes],
            "fc1": [grn.fc1 for grn in grns],
            "fc2": [grn.fc2 for grn in grns],
            "gate": [grn.gate_norm.glu.fc for grn in grns],
            "skip_norm": [resampler.norm for resampler in resamplers],
            "norm": [grn.gate_norm.add_norm.norm for grn in grns],
        }
        self._sources: dict[str, list[Tensor]] = {
            f"{name}_{kind}": [getattr(layer, kind) for layer in layers[name]]
            for name in layers
            for kind in ("weight", "bias")
        } | {"skip_gate": [resampler.mask for resampler in resamplers]}
        self._stacked = nn.ParameterDict(
            {
                name: nn.Parameter(torch.stack(sources).detach().reshape(len(sources), len(sources[0]), -1))
                for name, sources in self._sources.items()
            }
        )
        self._weight_grn, self._epsilon = network.flattened_grn, resamplers[0].norm.eps
        device = grns[0].fc1.weight.device
        self._resampling = resamplers[0].resample(torch.eye(grns[0].input_size, device=device)).T  # a linear map
        self._channel_identity = torch.eye(network.hidden_size, device=device)
        self._centering = self._channel_identity - 1 / network.hidden_size
        self._variable_identity = torch.eye(len(grns), device=device)[..., None]

    def list_source_parameters(self) -> list[Tensor]:
        """Return the parameters of `network` that the stacked ones replace."""
        return [source for sources in self._sources.values() for source in sources]

    @torch.no_grad()
    def update_source_parameters(self) -> None:
        """Copy the stacked parameters back to `network`."""
        for name, sources in self._sources.items():
            for source, value in zip(sources, self._stacked[name], strict=True):
                source.copy_(value.view_as(source))

    def forward(self, values: Tensor, context: Tensor | None) -> Tensor:
        """Return the weighted sum of the encoded `values`, whose shape is (batch, steps, variables)."""
        stacked, rows = dict(self._stacked), values.flatten(0, 1)
        flat_embedding = (self._variable_identity * stacked["embedding_weight"][..., 0]).flatten(1)
        embedded = torch.addmm(stacked["embedding_bias"].flatten(), rows, flat_embedding)
        scores = self._weight_grn(embedded.unflatten(0, values.shape[:2]), context)
        weights = torch.softmax(scores.flatten(0, 1).T, dim=0)

        centered = self._encode_variables(stacked, rows)
        inverse_sd = torch.rsqrt((centered * centered).sum(dim=1) / centered.shape[1] + self._epsilon)
        weighted = (centered * (weights * inverse_sd)[:, None]).flatten(0, 1)
        norm_gains = (stacked["norm_weight"] * self._channel_identity).flatten(0, 1)
        selected = torch.addmm(weights.T @ stacked["norm_bias"][..., 0], weighted.T, norm_gains)
        return selected.unflatten(0, values.shape[:2])

    def _encode_variables(self, stacked: dict[str, Tensor], rows: Tensor) -> Tensor:
        """Apply each variable's gated residual network, up to the centering of its final layer normalization."""
        inputs = functional.pad(rows.T[:, None], (0, 0, 0, 1), value=1.0)
        embedding = torch.cat([stacked["embedding_weight"], stacked["embedding_bias"]], dim=2)
        fc1 = torch.baddbmm(functional.pad(stacked["fc1_bias"], (1, 0)), stacked["fc1_weight"], embedding)
        gate_weight = torch.bmm(stacked["gate_weight"], stacked["fc2_weight"])
        gate_bias = torch.baddbmm(stacked["gate_bias"], stacked["gate_weight"], stacked["fc2_bias"])
        gated = functional.glu(torch.baddbmm(gate_bias, gate_weight, functional.elu(torch.bmm(fc1, inputs))), dim=1)

        centering = self._centering.expand(len(inputs), -1, -1)
        skip = torch.bmm(centering, torch.bmm(2 * torch.sigmoid(stacked["skip_gate"]) * self._resampling, embedding))
        variance = (torch.bmm(torch.bmm(skip.mT, skip) / skip.shape[1], inputs) * inputs).sum(dim=1, keepdim=True)
        normalized = functional.pad(inputs * torch.rsqrt(variance.relu() + self._epsilon), (0, 0, 0, 1), value=1.0)
        skip_norm = torch.cat([stacked["skip_norm_weight"] * skip, stacked["skip_norm_bias"]], dim=2)
        return torch.bmm(centering, torch.baddbmm(gated, skip_norm, normalized))
