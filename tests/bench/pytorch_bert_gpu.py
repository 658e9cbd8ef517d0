"""The peer of bench_gpu.py: BERT-base in eager PyTorch on one GPU, in bf16, on random tokens.

Prints one JSON object, with the samples per second under each of PyTorch's fused attentions.
"""

import json
import time

import torch
from bench.pytorch_bert import Bert, Sizes
from torch.nn.attention import SDPBackend, sdpa_kernel

BATCH = 32
# The vocabulary is padded to a multiple of 64, which gives the head its fastest products.
BASE = Sizes(words=30528, tokens=512, masked=77, layers=12, heads=12, hidden=768, feed_forward=3072)
WARMUP, STEPS = 8, 50
ATTENTIONS = {"FlashAttention": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def main() -> None:
    with torch.device("cuda"):
        model = Bert(BASE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)

    def seconds_for(steps: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            tokens = torch.randint(5, BASE.words, (BATCH, BASE.tokens), device="cuda")
            masked = torch.rand(BATCH, BASE.tokens, device="cuda").topk(BASE.masked).indices
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, masked)
            loss.backward()
            optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    rates = {}
    for name, backend in ATTENTIONS.items():
        with sdpa_kernel(backend):
            seconds_for(WARMUP)
            rates[name] = BATCH * STEPS / seconds_for(STEPS)
    report = {
        "samples_per_second": rates,
        "gpu": torch.cuda.get_device_name(),
        "version": torch.__version__,
        "mebibytes": torch.cuda.max_memory_allocated() >> 20,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
