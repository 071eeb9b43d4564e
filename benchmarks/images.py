"""A question about an image, beside transformers, and what encoding one costs another user's stream."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from octavo import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = 33
ROUNDS = 3
_shades = itertools.count()


def new_picture():
    picture = Image.new("RGB", (128, 96), "white")
    ImageDraw.Draw(picture).ellipse((34, 18, 94, 78), (255, next(_shades), 0))
    return picture


def question(picture, text="Describe this."):
    parts = [{"type": "image", "image": picture, "detail": "low"}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def ours(llm, chat, tokens=TOKENS):
    """When each token came, from the call on."""
    start, params = time.perf_counter(), SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    return [time.perf_counter() - start for delta in llm.stream(chat, params) for _ in delta.token_ids]


def theirs(model, processor, picture):
    start = time.perf_counter()
    prompt = processor.apply_chat_template(question(picture), add_generation_prompt=True)
    inputs = processor(text=prompt, images=[picture], do_image_splitting=False, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1)
    return time.perf_counter() - start


def beside_an_image(llm):
    """The gaps in a stream of text, while another request waits for its first token."""
    stream = llm.stream("Once upon a time", SamplingParams(max_tokens=2000, temperature=0, ignore_eos=True))
    next(stream)
    with ThreadPoolExecutor(1) as thread:
        other, times = thread.submit(ours, llm, question(new_picture()), 1), [time.perf_counter()]
        while not other.done():
            next(stream)
            times.append(time.perf_counter())
    stream.close()
    return [later - earlier for earlier, later in itertools.pairwise(times)], other.result()[0]


def report(name, rounds):
    first = statistics.median(times[0] for times in rounds)
    speed = statistics.median((len(times) - 1) / (times[-1] - times[0]) for times in rounds)
    print(f"{name:28} first token {first:.2f} s, then {speed:.0f} tokens/s", flush=True)


if __name__ == "__main__":
    processor = AutoProcessor.from_pretrained(MODEL, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.bfloat16)
    with LLM(MODEL, dtype="bfloat16") as llm:
        rounds = [
            (
                theirs(model, processor, picture),
                ours(llm, question(picture)),
                ours(llm, question(picture, "What colour is it?")),
            )
            for picture in (new_picture() for _ in range(ROUNDS))
        ]
        peer, fresh, again = zip(*rounds, strict=True)
        print(f"{'transformers':28} first token {statistics.median(peer):.2f} s")
        report("Octavo", fresh)
        report("Octavo, a second question", again)
        gaps, first = beside_an_image(llm)
        print(
            f"beside a stream: first token {first:.2f} s; the stream makes "
            f"{len(gaps) / sum(gaps):.0f} tokens/s, longest gap {max(gaps):.2f} s"
        )
