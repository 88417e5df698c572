"""Execution of only the final blocks of an image encoder, from cached activations.

Each lower block is stubbed to return its traced output for a probe image, except that the last
lower block returns the cached activations. The model's unmodified forward pass then executes the
remaining layers, so the method is independent of the architecture.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from vlbench.components.arrays import Floats
from vlbench.errors import PluginError
from vlbench.models.inference import Engine, ForwardFunction
from vlbench.models.intermediate_features import get_hidden_states


class _StopForward(Exception):
    """The signal by which a hook aborts a forward pass and returns a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor


def capture_module_input(module: nn.Module, run_forward: Callable[[], object]) -> Tensor:
    """Call `run_forward` until it calls `module`, and return the first argument of that call.

    Raises:
        PluginError: If `run_forward` never calls `module`.
    """

    def stop_forward(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _StopForward(inputs[0])

    try:
        with module.register_forward_pre_hook(stop_forward):
            run_forward()
    except _StopForward as signal:
        return signal.tensor
    raise PluginError(
        f"The backbone's forward pass never calls its {type(module).__name__} module. Check that "
        "word_embedding returns the layer that forward_texts calls on token ids."
    )


@dataclass(frozen=True)
class BlockTrace:
    """The outputs of the leading blocks of an image encoder for one probe image."""

    block_outputs: Mapping[str, Any]
    """The output of each block, by module name and in order of execution."""
    features: Tensor
    """The output of the complete encoder."""

    @classmethod
    def from_forward_pass(
        cls, model: nn.Module, blocks: Iterable[nn.Module], run_forward: Callable[[], Tensor]
    ) -> Self:
        """Trace the `blocks` that `run_forward` executes, except head blocks with 2-D outputs."""
        module_names = {module: name for name, module in model.named_modules()}
        block_outputs = {}

        def record_output(block: nn.Module, _inputs: Any, output: Any) -> None:
            if get_hidden_states(output).ndim > 2:
                block_outputs[module_names[block]] = output

        with ExitStack() as hooks, torch.no_grad():
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(record_output))
            features = run_forward()
        return cls(block_outputs, features)

    def drop_final_blocks(self, block_count: int) -> BlockTrace:
        """Return this trace without its last `block_count` blocks."""
        retained_count = max(len(self.block_outputs) - block_count, 0)
        retained_outputs = list(self.block_outputs.items())[:retained_count]
        return BlockTrace(dict(retained_outputs), self.features)

    @property
    def last_block_name(self) -> str:
        """The module name of the last traced block."""
        return list(self.block_outputs)[-1]

    @property
    def probe_activations(self) -> Tensor:
        """The hidden states of the last traced block for the probe image."""
        return get_hidden_states(self.block_outputs[self.last_block_name])

    def compute_activations(
        self, engine: Engine, forward: ForwardFunction, prepared_images: Sequence[Any]
    ) -> Floats:
        """Return the hidden states of `prepared_images` at `last_block_name` of `engine.model`."""

        def stop_forward(_block: nn.Module, _inputs: Any, output: Any) -> None:
            raise _StopForward(get_hidden_states(output))

        def forward_lower_blocks(model: Any, pixels: Any) -> Mapping[str, Tensor]:
            try:
                return forward(model, pixels)
            except _StopForward as signal:
                return {"activations": signal.tensor}

        last_block = engine.model.get_submodule(self.last_block_name)
        with last_block.register_forward_hook(stop_forward):
            return engine.map(forward_lower_blocks, prepared_images, ["activations"])["activations"]

    @contextmanager
    def stub_blocks(self, model: nn.Module, activations: Tensor) -> Iterator[None]:
        """Stub the traced blocks of `model`, within a `with` block.

        A forward pass on the probe image then returns the features for `activations`.
        """
        stub_outputs = dict(self.block_outputs)
        traced_output = stub_outputs[self.last_block_name]
        if isinstance(traced_output, Tensor):
            stub_outputs[self.last_block_name] = activations
        else:
            stub_outputs[self.last_block_name] = (activations, *traced_output[1:])
        with ExitStack() as cleanup:
            for name, output in stub_outputs.items():
                block_attributes = vars(model.get_submodule(name))
                block_attributes["forward"] = _create_stub(output)
                cleanup.callback(block_attributes.pop, "forward")
            yield


def _create_stub(output: object) -> Callable[..., object]:
    return lambda *_args, **_kwargs: output
