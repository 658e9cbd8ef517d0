"""The peer of `./dev bench train` for BERT: one rank, under DDP or DeepSpeed, on random tokens.

Prints one JSON object from rank 0. It needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
"""

import argparse
import json
import os
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

DROPOUT = 0.1


class Sizes(NamedTuple):
    words: int = 30522
    tokens: int = 128
    masked: int = 19
    layers: int = 6
    heads: int = 8
    hidden: int = 256
    feed_forward: int = 512


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.project = nn.Linear(sizes.hidden, 3 * sizes.hidden)
        self.mix = nn.Linear(sizes.hidden, sizes.hidden)
        self.widen = nn.Linear(sizes.hidden, sizes.feed_forward)
        self.narrow = nn.Linear(sizes.feed_forward, sizes.hidden)
        self.norms = nn.ModuleList(nn.LayerNorm(sizes.hidden, 1e-12) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        # Parted before they are transposed, so that the backward pass joins them with one copy.
        parts = self.project(x).unflatten(2, (3, self.heads, -1)).unbind(2)
        heads = (part.transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(*heads, dropout_p=DROPOUT)
        mixed = self.mix(mixed.transpose(1, 2).flatten(2))
        x = self.norms[0](x + functional.dropout(mixed, DROPOUT))
        inner = self.narrow(functional.gelu(self.widen(x)))
        return self.norms[1](x + functional.dropout(inner, DROPOUT))


class Bert(nn.Module):  # type: ignore[misc]
    """Only the masked places are scored."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        hidden = sizes.hidden
        self.words, self.places, self.kinds = (
            nn.Parameter(0.02 * torch.randn(rows, hidden)) for rows in (sizes.words, 512, 2)
        )
        self.norm = nn.LayerNorm(hidden, 1e-12)
        self.layers = nn.Sequential(*(Layer(sizes) for _ in range(sizes.layers)))
        self.head = nn.Sequential(nn.Linear(hidden, hidden), nn.GELU(), nn.LayerNorm(hidden, 1e-12))
        self.bias = nn.Parameter(torch.zeros(sizes.words))

    def forward(self, tokens: Tensor, masked: Tensor) -> Tensor:
        x = functional.embedding(tokens.scatter(1, masked, 4), self.words)
        x = self.norm(x + self.places[: tokens.shape[1]] + self.kinds[0])
        x = self.layers(functional.dropout(x, DROPOUT))
        x = self.head(x.gather(1, masked[..., None].expand(-1, -1, x.shape[2]))).flatten(0, 1)
        logits = functional.linear(x, self.words, self.bias)
        return functional.cross_entropy(logits, tokens.gather(1, masked).flatten())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("peer", choices=["ddp", "deepspeed"])
    parser.add_argument("precision", choices=["fp32", "bf16"])
    parser.add_argument("--batch", type=int, required=True, help="samples a rank")
    parser.add_argument("--warmup", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    args = parser.parse_args()

    ranks = int(os.environ["WORLD_SIZE"])
    bf16 = args.precision == "bf16"
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(1)
    dist.init_process_group("gloo")
    sizes = Sizes()
    model: Any = Bert(sizes)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    if args.peer == "deepspeed":
        import deepspeed

        # In bf16 it keeps the weights in 16 bits, and ZeRO holds their copy in fp32.
        config = {
            "train_micro_batch_size_per_gpu": args.batch,
            "bf16": {"enabled": bf16},
            "zero_optimization": {"stage": int(bf16)},
            "gradient_clipping": 0,
            "steps_per_print": 10**9,
        }
        model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    elif ranks > 1:
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True
        )

    def step() -> None:
        tokens = torch.randint(5, sizes.words, (args.batch, sizes.tokens))
        masked = torch.rand(args.batch, sizes.tokens).topk(sizes.masked).indices
        if args.peer == "deepspeed":
            model.backward(model(tokens, masked))
            model.step()
            return
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(tokens, masked)
        loss.backward()
        optimizer.step()

    def repeat(most: int, seconds: float) -> float:
        """Steps a second. On a processor without bf16, one step may take a minute."""
        start, done = time.perf_counter(), 0
        while done < most and (ranks > 1 or time.perf_counter() < start + seconds):
            step()
            done += 1
        return done / (time.perf_counter() - start)

    repeat(args.warmup, 3)
    rate = repeat(args.steps, 7) * args.batch * ranks

    if dist.get_rank() == 0:
        print(json.dumps({"samples_per_second": rate}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
