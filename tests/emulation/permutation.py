"""The Triton kernels that sort tokens by expert, in plain torch. Triton's interpreter would take minutes."""

import torch


def make_row_id_map(routing, tokens, experts):
    """For each token and expert, the token's row once all are sorted by expert, or −1."""
    expert, token = routing.T.nonzero().T
    rows = torch.full((tokens, 2 * experts + 1), -1, dtype=torch.int32)
    rows[token, expert] = torch.arange(len(token), dtype=torch.int32)
    return rows


def _sorted(rows, experts):
    expert, token = (rows[:, :experts].T >= 0).nonzero().T
    return token, expert


def permute_with_mask_map(states, rows, weights, scale, padding, tokens, experts, sent, *_):
    token, expert = _sorted(rows, experts)
    assert len(token) == sent
    return states[token], None, None if weights is None else weights[token, expert]


def unpermute_with_mask_map(states, rows, merging, weights, padding, tokens, experts, hidden):
    assert merging is None, "not emulated"
    token, expert = _sorted(rows, experts)
    merged = torch.zeros(tokens, hidden).index_add_(0, token, states.float()).to(states.dtype)
    return merged, None if weights is None else weights.new_zeros(tokens, experts).index_put_(
        (token, expert), weights
    )


def make_chunk_sort_map(sizes, order, tokens, _):
    """Each row's place once the chunks are in `order`."""
    chunk = torch.repeat_interleave(sizes)
    return order.argsort()[chunk].argsort(stable=True).argsort().int()


def sort_chunks_by_map(states, places, weights, tokens, hidden, is_forward):
    rows = places.argsort() if is_forward else places.long()
    return states[rows], None if weights is None else weights[rows]
