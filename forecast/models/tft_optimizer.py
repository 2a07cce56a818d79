"""The TFT's optimizer step, which never synchronizes with the host and is replayed as a CUDA graph on a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

BETAS = (0.9, 0.98)
EPSILON = 1e-8
MIN_EMA_WEIGHT = 0.02  # of the newest parameters, in their exponential moving average
EAGER_STEP_COUNT = 2  # before graph capture, during which cuDNN and cuBLAS must not allocate their workspaces


class Optimizer:
    """Adam with gradient clipping, on one flat parameter vector. The step counter and the schedule are on the device.

    Args:
        network: The module to train. Its parameters become views of `parameters`.
        compute_loss: Returns the loss of the step whose index it receives as a tensor of shape (1,).
        learning_rates: The learning rate of each step, on the device of `network`.

    Attributes:
        parameters: The flat parameter vector.
        moving_average: The exponential moving average of `parameters`, which varies less between steps.
    """

    def __init__(
        self, network: torch.nn.Module, compute_loss: Callable[[Tensor], Tensor], learning_rates: Tensor
    ) -> None:
        self._views, self._compute_loss = list(network.parameters()), compute_loss
        self.parameters = torch.nn.utils.parameters_to_vector(self._views).detach()
        torch.nn.utils.vector_to_parameters(self.parameters, self._views)
        self.moving_average = self.parameters.clone()
        self._mean, self._mean_square = torch.zeros_like(self.parameters), torch.zeros_like(self.parameters)
        steps = torch.arange(1, len(learning_rates) + 1, device=learning_rates.device)
        self._step_sizes = learning_rates * (1 - BETAS[1] ** steps).sqrt() / (1 - BETAS[0] ** steps)  # bias correction
        self._ema_weights = (10 / (steps + 9)).clamp(min=MIN_EMA_WEIGHT)
        self._step_index = torch.zeros(1, dtype=torch.int64, device=learning_rates.device)
        self._eager_steps_left = EAGER_STEP_COUNT
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream = torch.cuda.Stream() if self.parameters.is_cuda else None

    def run_step(self) -> None:
        """Run the next step. On a GPU, launching its small kernels one by one would take longer than they run."""
        if self._stream is None:
            self._update_parameters()
        elif self._eager_steps_left:
            self._eager_steps_left -= 1
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._update_parameters()
            torch.cuda.current_stream().wait_stream(self._stream)
        else:
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                    self._update_parameters()
            self._graph.replay()

    def _update_parameters(self) -> None:
        with torch.enable_grad():
            loss = self._compute_loss(self._step_index)
            gradients = torch.autograd.grad(loss, self._views, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1) for part in gradients])
        gradient /= gradient.norm().clamp(min=1)
        self._mean.lerp_(gradient, 1 - BETAS[0])
        self._mean_square.lerp_(gradient.square(), 1 - BETAS[1])
        self.parameters -= self._step_sizes[self._step_index] * self._mean / (self._mean_square.sqrt() + EPSILON)
        self.moving_average.lerp_(self.parameters, self._ema_weights[self._step_index])
        self._step_index += 1
