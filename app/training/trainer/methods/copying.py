"""Start a new EAGLE-3 head with attention that copies the tokens it attends to.

Much of an answer repeats its context: names, numbers and phrases. From random weights, a head is
slow to learn that, because attending to the right token gains nothing until the values pass that
token on, and the reverse. With the values set beforehand, only the attention is left to learn.
"""

import torch

# The weight of a token that all query heads attend to, beside the hidden state in the residual.
_STRENGTH = 3


def start_as_copier(layer: torch.nn.Module, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
    """`inputs` has some tokens' embeddings, and `outputs` has their rows of the output head."""
    attention, hidden = layer.self_attn, inputs.shape[1]
    values, groups = attention.v_proj.weight.data, attention.num_key_value_groups
    rank = min(len(values), hidden)
    # The values are narrower than an embedding. These are the directions that carry most of a
    # token from its embedding to its logit.
    covariance = (outputs - outputs.mean(0)).T @ (inputs - inputs.mean(0))
    write, _, read = torch.svd_lowrank(covariance, rank)
    # The layer's input is the token's embedding, and then the target's hidden state.
    values[:rank] = torch.nn.functional.pad(read.T, (0, hidden))
    by_head = torch.nn.functional.pad(write, (0, len(values) - rank))
    by_head = by_head.view(hidden, -1, attention.head_dim).repeat_interleave(groups, dim=1)
    attention.o_proj.weight.data.copy_(by_head.flatten(1) * _STRENGTH / groups)
    # A random MLP would only add noise to that.
    layer.mlp.down_proj.weight.data.zero_()
