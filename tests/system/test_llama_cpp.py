"""An export of the real model, converted to GGUF and served by a real llama.cpp."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from served import wait_for
from shipping import AWKWARD
from templates import TASK, tokenizer_for
from tiny import REAL_MODEL, ROOT, command, write_pipelines

from verigrad.model.renderer import Renderer
from verigrad.text.plain_chat import chat_text, template_for
from verigrad.text.question_form import Wording
from verigrad.text.settings import TextPipeline

pytestmark = pytest.mark.slow

BIN = ROOT / ".llama.cpp/bin"
PROMPT = {"system": f"Sort support tickets. {AWKWARD}", "question": 'Ticket: "{question}"\nLabel?'}


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    if not (BIN / "llama-server").exists():
        assert not os.environ.get("CI"), "CI should have installed llama.cpp"
        pytest.skip("llama.cpp is not installed. `make llama-cpp` installs it.")
    root = tmp_path_factory.mktemp("llama.cpp")
    tickets = {
        "model": {"name": REAL_MODEL, "device": "cpu"},
        "tasks": str(ROOT / "examples/files/tickets.csv"),
        "prompt": PROMPT,
        "rounds": 1,
        "algorithm": {"name": "sft"},
        "training": {"prompts_per_round": 8},
        "evaluation": {"size": 34, "validation_size": 2, "k": 1},
    }
    write_pipelines(root, tickets=tickets)
    succeeded(command("run", "tickets", "--no-prefect", "--out", "run", cwd=root))
    succeeded(command("export", "run", "model", cwd=root))
    convert = [sys.executable, BIN / "convert_hf_to_gguf.py", "model", "--outfile", "model.gguf", "--outtype", "f32"]
    succeeded(subprocess.run(convert, cwd=root, capture_output=True, text=True))
    return root


@contextmanager
def serving(root, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", root / "server.log"
    arguments = ["--model", "model.gguf", "--jinja", "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]

    def is_up():
        assert server.poll() is None, log.read_text()
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with log.open("w") as file:
        server = subprocess.Popen([BIN / "llama-server", *arguments, *options], cwd=root, stdout=file, stderr=file)
    try:
        wait_for(is_up)
        yield url
    finally:
        server.kill()
        server.wait()


def test_plain_messages_get_the_runs_score(root, monkeypatch):
    monkeypatch.setenv("VERIGRAD_API_KEY", "sesame-0f3a9c")
    with serving(root, "--api-key", "sesame-0f3a9c") as url:
        scores = json.loads(succeeded(command("evaluate", "run", "--url", url, cwd=root)))
    assert (scores["n"], scores["other_prompts"]) == (34, 0)
    assert scores["stored"]["accuracy"] > 0
    # Its arithmetic rounds otherwise, which may turn a close call.
    assert scores["different_answers"] <= 2
    assert abs(scores["difference"]["difference"]) <= 0.03


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("smollm2", {"chat": False}),
        ("smollm2", {"examples": 0}),
        ("qwen2_5", {}),
        ("qwen3", {"template_options": {"enable_thinking": False}}),
        ("llama3_2", {}),
        ("gemma3", {}),
        ("gptoss", {}),
        ("phi4", {}),
    ],
)
def test_its_jinja_engine_writes_the_prompts_that_transformers_does(root, name, prompt):
    config, tokenizer = TextPipeline(model={"name": "unused"}, prompt=PROMPT | prompt), tokenizer_for(name)
    # The server's are the real model's.
    tokenizer.bos_token, tokenizer.eos_token = "<|im_start|>", "<|im_end|>"
    example = TASK | {"question": f"Is it {AWKWARD}?", "answer": f"\U0001f600 {AWKWARD}"}
    template = template_for(config, Renderer(config, [example], tokenizer, None), [TASK], Wording("Is it ", "?"))
    (root / "other.jinja").write_text(template, encoding="utf-8")
    chats = [
        [("user", f"{AWKWARD} \U0001f600")],
        [("system", "Mine."), ("user", "Hello.")],
        [("user", "Hello."), ("assistant", "Hello!"), ("user", "Why?")],
        [("user", config.prompt.asked(example)), ("assistant", AWKWARD), ("user", config.prompt.asked(TASK))],
    ]
    with serving(root, "--chat-template-file", "other.jinja", "--no-warmup") as url:
        for chat in chats:
            messages = [{"role": role, "content": text} for role, text in chat]
            written = httpx.post(f"{url}/apply-template", json={"messages": messages}, trust_env=False).json()
            assert written == {"prompt": chat_text(tokenizer, template, messages)}
