"""Slow and obvious twins of the fast paths. They share no code with the package."""

from functools import partial

import numpy as np
import torch


def blocks_of(network):
    """The first list of as many modules as the model has layers that a token runs through."""
    called, depth = set(), network.config.get_text_config().num_hidden_layers
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: called.add(module)
    ):
        # This also resets dynamic RoPE, which remembers the last long prompt.
        network(input_ids=torch.tensor([[0]]), use_cache=False)
    lists = [module for module in network.modules() if isinstance(module, torch.nn.ModuleList)]
    return next(module for module in lists if len(module) == depth and called.intersection(module))


@torch.no_grad()
def run_alone(network, tokens, change=None, layers=(), at=()):
    """One prompt through plain transformers: streams by layer and token, and log-probabilities.

    `change` is done to the vector of each token `at`, as it leaves the blocks `layers`.
    """
    blocks = blocks_of(network)
    streams = [None] * (len(blocks) + 1)

    def keep(layer, _block, _inputs, output):
        stream = (output[0] if isinstance(output, tuple | list) else output)[0]
        for index in at if layer in layers else ():
            stream[index] = change(stream[index].clone())
        # It stands for later layers too, until their blocks run. Some never do on text.
        streams[layer:] = [stream.clone()] * len(streams[layer:])

    def enter(block, args, kwargs):
        keep(0, block, (), args[0] if args else kwargs["hidden_states"])

    hooks = [blocks[0].register_forward_pre_hook(enter, with_kwargs=True)]
    hooks += [block.register_forward_hook(partial(keep, n + 1)) for n, block in enumerate(blocks)]
    logits = network(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return torch.stack(streams).float().numpy(), logits.float().log_softmax(-1).numpy()


def log_prob(log_probs, tokens, start, stop):
    return sum(float(log_probs[at - 1, tokens[at]]) for at in range(start, stop))


def relative_error(actual, expected):
    """The largest over all vectors."""
    gaps = np.linalg.norm(np.asarray(actual) - expected, axis=-1)
    return (gaps / np.linalg.norm(expected, axis=-1)).max()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def pair_log_odds(direction, pos, neg):
    """For sides that are centred here, each on its own mean."""
    unit = direction / np.linalg.norm(direction)
    r = (sigmoid((pos - pos.mean(0)) @ unit) + 1 - sigmoid((neg - neg.mean(0)) @ unit)) / 2
    r = r.clip(1e-6, 1 - 1e-6)
    return np.log(r / (1 - r))


def ccs_loss(theta, pos, neg):
    a, b = torch.sigmoid(pos @ theta), torch.sigmoid(neg @ theta)
    return ((a + b - 1) ** 2 + torch.min(a, b) ** 2).mean()


def ccr_loss(theta, pos, neg):
    unit = theta / theta.norm()
    mirror = torch.eye(len(theta)) - 2 * torch.outer(unit, unit)
    return (pos - neg @ mirror.T).norm(dim=1).mean()


def adamw(loss, start, pos, neg, steps):
    theta = start.clone().requires_grad_()
    optimiser = torch.optim.AdamW([theta], lr=1e-3, weight_decay=0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(theta, pos, neg).backward()
        optimiser.step()
    return theta.detach()
