"""The attention LSTM decoder, with an explicit backward pass through time, and the loop over time steps.

Autograd would allocate a full-size gradient of every weight matrix and of the encoded instruction at every
step. Here the loop propagates only vectors, and each of those gradients is one matrix product at the end.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from seq2seq.batching import Packing
from seq2seq.devices import disable_autocast, get_autocast_dtype

Tensors = Sequence[Tensor]


def scan(
    step: Callable[..., tuple[Tensors, Tensors]],
    packing: Packing,
    *,
    constants: Tensors = (),
    state: Tensors,
    inputs: Tensors,
    reverse: bool = False,
) -> tuple[Tensors, Tensors]:
    """Call `step(*constants, *state, *inputs)` at each time step. It returns the next state and its outputs.

    `constants` and `state` have one row per episode; `inputs` and the outputs have one per packed step.
    With `reverse`, `state` must be zero. Return the final state and all outputs. Not differentiable.
    """
    sizes, direction = packing.sizes, -1 if reverse else 1
    time_steps = list(zip(sizes, *(tensor.split_with_sizes(sizes) for tensor in inputs), strict=True))
    outputs, active_count, active_constants = [], 0, constants
    for size, *step_inputs in time_steps[::direction]:
        if size != active_count:
            active_count = size
            active_constants = [_resize_rows(tensor, size) for tensor in constants]
            state = [_resize_rows(tensor, size) for tensor in state]
        state, output = step(*active_constants, *state, *step_inputs)
        outputs.append(output)
    return state, [torch.cat(tensors) for tensors in zip(*outputs[::direction], strict=True)]


def _resize_rows(values: Tensor, row_count: int) -> Tensor:
    """Truncate `values` to `row_count` rows, or pad it with zeros."""
    if len(values) < row_count:
        return F.pad(values, (0, 0) * (values.dim() - 1) + (0, row_count - len(values)))
    return values if len(values) == row_count else values[:row_count]


class Weights(NamedTuple):
    """The decoder's weights. `size` is its width, and the gate order is input, forget, candidate, output."""

    query: Tensor
    """[size, size]"""
    from_hidden: Tensor
    """[4 x size, size]"""
    from_context: Tensor
    """[4 x size, size]"""
    query_bias: Tensor


class Trace(NamedTuple):
    """The activations that the backward pass needs, with one row per packed step."""

    hidden: Tensor
    cell: Tensor
    context: Tensor
    attention: Tensor
    query: Tensor
    gates: Tensor
    """The sigmoid of all four gates. The candidate's quarter is unused."""
    candidate: Tensor
    tanh_cell: Tensor
    """tanh of the cell state before dropout."""


def _multiply(rows: Tensor, matrix: Tensor) -> Tensor:
    """Multiply in the dtype of `matrix`, and return float32."""
    return (
        rows @ matrix
        if rows.dtype == matrix.dtype == torch.float32
        else (rows.to(matrix.dtype) @ matrix).float()
    )


def _forward_step(
    transposed_weights: Weights,
    memory: Tensor,
    bias: Tensor,
    hidden: Tensor,
    cell: Tensor,
    input_projection: Tensor,
    *dropout_masks: Tensor,
) -> tuple[Tensors, Trace]:
    """Attend with the previous hidden state, then update the LSTM cell.

    `memory` is [episodes, tokens, size], `bias` [episodes, 1, tokens] and `input_projection` [episodes,
    4 x size]. `dropout_masks` scale the hidden state and the cell state.
    """
    query = _multiply(hidden, transposed_weights.query).add_(transposed_weights.query_bias)
    attention = torch.bmm(query.unsqueeze(1), memory.mT).add_(bias).softmax(2)
    context = torch.bmm(attention, memory).squeeze(1)
    gates = _multiply(hidden, transposed_weights.from_hidden).add_(input_projection)
    gates += _multiply(context, transposed_weights.from_context)
    candidate, gates = gates.chunk(4, 1)[2].tanh(), gates.sigmoid()
    input_gate, forget_gate, _, output_gate = gates.chunk(4, 1)
    cell = torch.addcmul(forget_gate * cell, input_gate, candidate)
    tanh_cell = cell.tanh()
    hidden = output_gate * tanh_cell
    if dropout_masks:
        hidden, cell = hidden * dropout_masks[0], cell * dropout_masks[1]
    return (hidden, cell), Trace(hidden, cell, context, attention, query, gates, candidate, tanh_cell)


def _backward_step(
    weights: Weights,
    memory: Tensor,
    d_next_hidden: Tensor,
    d_next_cell: Tensor,
    d_hidden: Tensor,
    d_cell: Tensor,
    d_context: Tensor,
    d_attention: Tensor,
    attention: Tensor,
    gate_slopes: Tensor,
    cell_from_hidden: Tensor,
    forget_gate: Tensor,
    *cell_dropout_mask: Tensor,
) -> tuple[Tensors, Tensors]:
    """Backpropagate through one time step. `d_next_hidden` and `d_next_cell` come from the next step."""
    d_hidden, d_cell = d_hidden + d_next_hidden, d_cell + d_next_cell
    if cell_dropout_mask:
        d_cell *= cell_dropout_mask[0]
    d_cell.addcmul_(d_hidden, cell_from_hidden)
    d_gates = torch.cat([d_cell, d_cell, d_cell, d_hidden], 1).mul_(gate_slopes)
    d_context = _multiply(d_gates, weights.from_context).add_(d_context)
    d_scores = torch.bmm(d_context.unsqueeze(1), memory.mT).add_(d_attention).mul_(attention)
    d_scores.addcmul_(attention, d_scores.sum(2, keepdim=True), value=-1)
    d_query = torch.bmm(d_scores, memory).squeeze(1)
    d_previous_hidden = _multiply(d_gates, weights.from_hidden).add_(_multiply(d_query, weights.query))
    return (d_previous_hidden, d_cell.mul_(forget_gate)), (d_gates, d_context, d_scores, d_query)


def unroll(
    weights: Weights,
    memory: Tensor,
    bias: Tensor,
    input_projection: Tensor,
    hidden: Tensor,
    cell: Tensor,
    dropout_masks: Tensor | None,
    packing: Packing,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the hidden state, cell state, context and attention of every packed step.

    `dropout_masks` is [2, steps, size], for the hidden state and the cell state.
    """
    dtype = get_autocast_dtype(memory.device)
    with disable_autocast(memory):
        hidden, cell, context, attention = _Unroll.apply(
            packing,
            dtype,
            bias.unsqueeze(1),
            dropout_masks,
            memory,
            input_projection.float(),
            hidden,
            cell,
            *weights,
        )
    return hidden, cell, context, attention.squeeze(1)


class _Unroll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        packing: Packing,
        dtype: torch.dtype,
        bias: Tensor,
        dropout_masks: Tensor | None,
        memory: Tensor,
        input_projection: Tensor,
        hidden: Tensor,
        cell: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        weights = Weights(*(parameter.to(dtype) for parameter in parameters))
        inputs = (input_projection, *(() if dropout_masks is None else dropout_masks))
        step = partial(_forward_step, Weights(*(weight.t() for weight in weights)))
        _, trace = scan(step, packing, constants=(memory, bias), state=(hidden, cell), inputs=inputs)
        ctx.packing = packing
        ctx.save_for_backward(dropout_masks, memory, hidden, cell, *weights, *trace)
        return tuple(trace[:4])

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        dropout_masks, memory, initial_hidden, initial_cell, *saved_tensors = ctx.saved_tensors
        weights, trace, packing = Weights(*saved_tensors[:4]), Trace(*saved_tensors[4:]), ctx.packing
        previous_hidden, previous_cell = (
            torch.cat(states).index_select(0, packing.previous_rows)
            for states in ((initial_hidden, trace.hidden), (initial_cell, trace.cell))
        )

        # Precompute, for all steps at once, every factor that is independent of the incoming gradient.
        input_gate, forget_gate, _, output_gate = trace.gates.chunk(4, 1)
        gate_slopes = torch.addcmul(trace.gates, trace.gates, trace.gates, value=-1)
        input_slope, forget_slope, candidate_slope, output_slope = gate_slopes.chunk(4, 1)
        input_slope *= trace.candidate
        forget_slope *= previous_cell
        torch.addcmul(input_gate, input_gate, trace.candidate.square(), value=-1, out=candidate_slope)
        output_slope *= trace.tanh_cell
        cell_from_hidden = torch.addcmul(output_gate, output_gate, trace.tanh_cell.square(), value=-1)
        factors = [trace.attention, gate_slopes, cell_from_hidden, forget_gate]
        if dropout_masks is not None:
            output_slope *= dropout_masks[0]
            cell_from_hidden *= dropout_masks[0]
            factors.append(dropout_masks[1])
        (d_hidden, d_cell), (d_input_projection, d_context, d_scores, d_query) = scan(
            partial(_backward_step, weights),
            packing,
            constants=[memory],
            state=[torch.zeros_like(initial_hidden)] * 2,
            inputs=[*output_gradients, *factors],
            reverse=True,
        )

        dtype = weights.query.dtype
        d_memory = packing.pad(trace.attention.squeeze(1)).mT @ packing.pad(d_context)
        d_memory.baddbmm_(packing.pad(d_scores.squeeze(1)).mT, packing.pad(trace.query))
        d_weights = Weights(
            query=_multiply(d_query.T, previous_hidden.to(dtype)),
            query_bias=d_query.sum(0),
            from_hidden=_multiply(d_input_projection.T, previous_hidden.to(dtype)),
            from_context=_multiply(d_input_projection.T, trace.context.to(dtype)),
        )
        return None, None, None, None, d_memory, d_input_projection, d_hidden, d_cell, *d_weights
