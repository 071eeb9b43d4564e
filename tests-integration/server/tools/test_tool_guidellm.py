import json
import subprocess

from serving import CHAT_MODEL


def test_guidellm_completes_a_run(smol, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={smol.url}",
        "--profile": "kind=concurrent,streams=4",
        "--constraint": "kind=max_requests,count=12",
        "--tokenizer": f"kind=huggingface_auto,model={CHAT_MODEL}",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        "--output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    words = [word for pair in options.items() for word in pair]
    subprocess.run(["guidellm", "run", *words, "--disable-progress"], cwd=tmp_path, check=True)
    [run] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert not run["requests"]["errored"]
    assert [request["output_tokens"] for request in run["requests"]["successful"]] == [16] * 12
