"""An export, served by a real vLLM."""

import json

import httpx
import pytest
from shipping import AWKWARD
from vllm_servers import KEY, ensure_running, make_servers, save_model

from verigrad.experiments.plans import find_adapter

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory, tokenizer):
    return save_model(tmp_path_factory.mktemp("model"), tokenizer)


def test_plain_messages_get_the_scored_answers(run, cli, tmp_path, monkeypatch):
    prompt = {"examples": 1, "system": AWKWARD, "question": 'Say "it": {question}'}
    job = run(rounds=1, prompt=prompt, tasks={"families": "agreement"}, sampler={"stop": []}, evaluation={"size": 16})
    assert cli("export", job.folder.path, tmp_path / "exported").returncode == 0
    (server,) = make_servers(tmp_path / "exported", tmp_path, 1)
    # As a user would start it, it takes its defaults from the export.
    server._command[server._command.index("--generation-config") + 1] = "auto"
    monkeypatch.setenv("VERIGRAD_API_KEY", KEY)
    adapter = find_adapter(job.folder.path)
    body = {"messages": [{"role": "user", "content": adapter.split("holdout")["question"][0].as_py()}]}
    try:
        ensure_running(server)
        result = cli("evaluate", job.folder.path, "--url", server.url)
        headers = {"Authorization": f"Bearer {KEY}"}
        bare = httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=headers, trust_env=False, timeout=60)
    finally:
        server.stop()
    assert result.returncode == 0, result.stderr
    scores = json.loads(result.stdout)
    assert (scores["other_prompts"], scores["difference"]["difference"], scores["difference"]["n"]) == (0, 0, 16)
    # A random model writes parts of characters, which a server holds back at the end of a reply.
    reply, stored = bare.json()["choices"][0]["message"]["content"], adapter.stored_answers("holdout")[0]["completion"]
    assert reply.rstrip("\ufffd") == stored.rstrip("\ufffd")
