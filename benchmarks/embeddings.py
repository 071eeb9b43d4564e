"""Embeds texts of mixed length, in turns with sentence-transformers at the same precision.

Both are timed from strings to an array. The texts are passages of Python's manual, of log-normal lengths.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from octavo import LLM


def passages(count):
    """From a few words to a few hundred, with a median of 35."""
    words = [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()]
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(35), 0.9, count).astype(int).clip(2, 400)
    starts = random.integers(0, len(words) - 400, count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def arithmetic(config, lengths):
    """The FLOP of the layers' matrices and of attention, without padding."""
    hidden = config.hidden_size
    matrices = 4 * hidden * hidden + 2 * hidden * config.intermediate_size
    return config.num_hidden_layers * sum(2 * n * matrices + 4 * n * n * hidden for n in lengths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--batch-size", type=int, default=32, help="of sentence-transformers; 32 is its default"
    )
    parser.add_argument("--peak", type=float, help="this machine's GFLOP/s in that dtype")
    options = parser.parse_args()

    texts = passages(options.texts)
    peer = SentenceTransformer(
        options.model, device="cpu", model_kwargs={"dtype": getattr(torch, options.dtype)}
    )
    with LLM(options.model, device="cpu", dtype=options.dtype) as llm:
        lengths = [min(len(llm.tokenize(text)), llm.max_context) for text in texts]
        runs = {
            "octavo": lambda some: llm.embed(some, truncate_prompt_tokens=-1),
            "sentence-transformers": lambda some: peer.encode(some, batch_size=options.batch_size),
        }
        times, vectors = {name: [] for name in runs}, {}
        for run in runs.values():
            run(texts[:32])
        for _ in range(options.rounds):
            for name, run in runs.items():
                start = time.perf_counter()
                vectors[name] = run(texts)
                times[name].append(time.perf_counter() - start)

    print(
        f"{len(texts)} texts, {sum(lengths)} tokens ({min(lengths)} to {max(lengths)} each), {options.dtype}"
    )
    for name, each in times.items():
        seconds = statistics.median(each)
        speed = arithmetic(peer[0].config, lengths) / seconds / 1e9
        share = f", {speed / options.peak:.0%} of the peak" if options.peak else ""
        print(f"{name}: {seconds:.2f} s, {len(texts) / seconds:.0f} texts/s, {speed:.0f} GFLOP/s{share}")
    print("ratios:", *(f"{theirs / ours:.2f}" for ours, theirs in zip(*times.values(), strict=True)))
    print(f"least cosine: {torch.cosine_similarity(*map(torch.tensor, vectors.values())).min():.6f}")


if __name__ == "__main__":
    main()
