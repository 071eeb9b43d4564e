"""`octavo bench serve` beside guidellm, on a server whose pace is fixed: so only the clients can differ.

python benchmarks/load_generators.py [GUIDELLM]
"""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from aiohttp import web

USERS, REQUESTS, TOKENS = 4, 24, 32
FIRST_SECONDS, LATER_SECONDS = 0.3, 0.02
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


async def answer(request):
    loop = asyncio.get_running_loop()
    arrived = loop.time()
    await request.read()
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for n in range(TOKENS):
        await asyncio.sleep(arrived + FIRST_SECONDS + n * LATER_SECONDS - loop.time())
        choice = {"delta": {"content": " a"}, "finish_reason": "length" if n == TOKENS - 1 else None}
        usage = {"prompt_tokens": 32, "completion_tokens": n + 1}
        await response.write(f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


async def models(_):
    return web.json_response({"data": [{"id": "paced"}]})


def ours(url):
    flags = ["--chat", "--concurrency", USERS, "--num-prompts", REQUESTS, "--output-len", TOKENS, "--json"]
    command = [sys.executable, "-m", "octavo", "bench", "serve", url, *map(str, flags)]
    [run] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["runs"]
    return [*(run[name]["p50"] for name in ("ttft_ms", "tpot_ms", "latency_ms")), run["throughput_tps"]]


def theirs(url, program):
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "--backend": f"kind=openai_http,target={url}",
            "--profile": f"kind=concurrent,streams={USERS}",
            "--constraint": f"kind=max_requests,count={REQUESTS}",
            "--tokenizer": f"kind=huggingface_auto,model={TOKENIZER}",
            "--data": f"kind=synthetic_text,prompt_tokens=32,output_tokens={TOKENS}",
            "--output": f"kind=json,path={folder}/report.json",
        }
        command = [program, "run", *(word for pair in options.items() for word in pair), "--disable-progress"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        [run] = json.loads(Path(folder, "report.json").read_text())["benchmarks"]
    found = {
        name: metric.get("successful") for name, metric in run["metrics"].items() if isinstance(metric, dict)
    }
    times = [found[name]["median"] for name in ("time_to_first_token_ms", "inter_token_latency_ms")]
    return [*times, 1000 * found["request_latency"]["median"], found["output_tokens_per_second"]["mean"]]


async def main(program="guidellm"):
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", answer), web.get("/{path:.*}", models)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    figures = await asyncio.to_thread(ours, url), await asyncio.to_thread(theirs, url, program)
    await runner.cleanup()
    for name, our, their in zip(
        ("ttft_ms", "tpot_ms", "latency_ms", "throughput_tps"), *figures, strict=True
    ):
        print(f"{name:16}{our:8.1f} guidellm {their:8.1f} {our / their - 1:+.1%}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
