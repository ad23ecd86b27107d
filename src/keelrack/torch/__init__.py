"""Lets a PyTorch job take in a replacement node while the other ranks keep their processes.

    swap = keelrack.torch.HotSwap.of(build)
    for step in swap.steps(1000):
        net, optimizer = swap.parts
        with swap.attempt():
            optimizer.zero_grad()
            loss_of(net, batch(step, swap.rank)).backward()
            optimizer.step()

It needs PyTorch, which the extra `keelrack[torch]` installs. See docs/jobs/pytorch.md for its use, and
`hot_swap.py` for why it is right.
"""

from keelrack.torch.hot_swap import HotSwap

__all__ = ["HotSwap"]
