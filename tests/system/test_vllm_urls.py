"""Sampling on real vLLM servers that the run is given."""

import json
import re
import socket
from contextlib import closing
from dataclasses import replace
from random import Random

import httpx
import pytest
import torch
from gradients import gradient_of
from safetensors.torch import load_file, save_file
from scripted import write_worlds
from tiny import Killed, counting_rollouts, has_an_e, make_job, one_batch, relative_gap, tiny_settings
from turns import play
from vllm_servers import KEY, adapters_on, ensure_running, make_servers, processes_of, save_model

from verigrad.config.overrides import merge
from verigrad.experiments.stage_replay import Replay
from verigrad.model.policy import Policy
from verigrad.model.sampler import Limits, LocalSampler, Request, StoppingCriteria
from verigrad.model.vllm.client import Server, Snapshots
from verigrad.store.parquet import read_whole_table
from verigrad.store.tables import make_table
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Exchange
from verigrad.util.errors import InputError, RunError

pytestmark = pytest.mark.vllm

# Long enough for a server to cache their beginnings. Like a real one, each ends in a whole character.
PROMPTS = [(*range(start, start + 70), 28) for start in (3, 50, 200, 300)]
REQUESTS = [Request(prompt, 4, seed, temperature=0.6) for seed, prompt in enumerate(PROMPTS)]
GREEDY = [Request(prompt, 1, 0, temperature=0) for prompt in PROMPTS]
LIMITS = Limits(8)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory, tokenizer):
    return save_model(tmp_path_factory.mktemp("model"), tokenizer)


@pytest.fixture(scope="module")
def servers(model_folder, tmp_path_factory):
    servers = make_servers(model_folder, tmp_path_factory.mktemp("logs"), 2)
    try:
        ensure_running(*servers)
        yield servers
    finally:
        for server in servers:
            server.stop()


@pytest.fixture
def on(servers, monkeypatch, use_verifier):
    """The settings that put a pipeline on the first server, or on those that are named."""
    monkeypatch.setenv("VLLM_API_KEY", f"{KEY}\n")
    use_verifier(has_an_e)

    def on(*chosen, vllm=None, **changes):
        ensure_running(*(chosen := chosen or servers[:1]))
        return merge({"sampler": {"vllm": {"urls": [server.url for server in chosen], **(vllm or {})}}}, changes)

    return on


@pytest.fixture
def start(model_folder):
    runtimes = []

    def start(settings):
        runtimes.append(TextRuntime(TextPipeline.model_validate(tiny_settings(model_folder, **settings)), TEXT_STAGES))
        return runtimes[-1]

    yield start
    for runtime in runtimes:
        runtime.sampler.engine.close()


@pytest.fixture
def run(model_folder, tmp_path):
    def run(settings, name="run", stages=None):
        with closing(make_job(model_folder, tmp_path / name, stages, **settings)) as job, job.folder.locked():
            job.run()
        return job

    return run


def update(policy, seed=0):
    generator = torch.Generator().manual_seed(seed)
    policy.load_weights({k: v + 0.1 * torch.randn(v.shape, generator=generator) for k, v in policy.weights().items()})


@torch.no_grad()
def largest_gap(policy, requests, groups):
    return max(
        (
            policy.score([Exchange(request.prompt_ids, each.ids)], request.temperature or 1).logprobs[0]
            - torch.tensor(each.logprobs)
        )
        .abs()
        .max()
        for request, group in zip(requests, groups, strict=True)
        for each in group
    )


def ids_of(groups):
    return [[each.ids for each in group] for group in groups]


def rows_of(job, name):
    return read_whole_table(job.folder, name).to_pylist()


@pytest.mark.parametrize("temperature", [0.6, 1.4])
def test_log_probabilities_agree_after_a_large_update(on, start, temperature):
    runtime, requests = start(on()), [replace(each, temperature=temperature) for each in REQUESTS]
    before = runtime.sampler.engine.sample(requests, LIMITS)
    update(runtime.learner.policy)
    assert largest_gap(runtime.learner.policy, requests, before) > 1
    assert largest_gap(runtime.learner.policy, requests, runtime.sampler.engine.sample(requests, LIMITS)) < 1e-3


def test_a_server_that_keeps_its_old_weights_stops_the_run(on, run, monkeypatch, tmp_path):
    first, real = [], Snapshots.of

    def of(snapshots, policy):
        if not first and all(map(torch.equal, policy.weights().values(), policy.initial_weights.values())):
            first.append(real(snapshots, policy))
        return first[0] if first else real(snapshots, policy)

    monkeypatch.setattr(Snapshots, "of", of)
    with pytest.raises(RunError, match="samples from another policy"):
        run(on(training={"learning_rate": 0.05, "warmup_updates": 0}))
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["status"], summary["rounds"]) == ("failed", 1)


@pytest.mark.parametrize("stale", [0, 1])
def test_truncation_does_not_hide_one_stale_server_of_two(on, start, servers, monkeypatch, stale):
    runtime, real, first = start(on(*servers)), Server.hold, []
    requests = [replace(each, top_k=5, seed=seed) for seed, each in enumerate(REQUESTS * 6)]

    def hold(server, snapshot):
        first.append(snapshot)
        return real(server, first[0] if server.url == servers[stale].url else snapshot)

    runtime.sampler.engine.sample(GREEDY, LIMITS)
    monkeypatch.setattr(Server, "hold", hold)
    runtime.sampler.engine.sample(requests, LIMITS)
    update(runtime.learner.policy)
    with pytest.raises(RunError, match=f"{servers[stale].url} samples from another policy"):
        runtime.sampler.engine.sample(requests, LIMITS)


def test_a_server_of_another_model_is_caught_before_anything_is_scored(on, run, tmp_path, tokenizer):
    other = save_model(tmp_path / "other", tokenizer, initializer_range=0.12)
    with pytest.raises(RunError, match=r"must serve model\.name"):
        run(on(model={"name": str(other)}))
    assert not (tmp_path / "run/holdout").exists()


@pytest.mark.parametrize(
    ("renamed", "said"), [("model.layers.", "ignores the adapter"), ("model.layers.0.", "only part of the adapter")]
)
def test_an_adapter_whose_keys_the_server_does_not_match_stops_the_run_at_its_start(
    on, run, monkeypatch, tmp_path, renamed, said
):
    real = Policy.save

    def save(policy, folder):
        real(policy, folder)
        file = folder / "adapter_model.safetensors"
        save_file({name.replace(renamed, f"other.{renamed}"): value for name, value in load_file(file).items()}, file)

    monkeypatch.setattr(Policy, "save", save)
    with pytest.raises(RunError, match=said):
        run(on())
    assert not (tmp_path / "run/holdout").exists()


def test_each_version_has_a_new_name_and_the_old_one_is_unloaded(on, start, servers):
    runtime, names, answers = start(on()), [], []
    for seed in range(3):
        update(runtime.learner.policy, seed)
        answers.append(ids_of(runtime.sampler.engine.sample(GREEDY, LIMITS)))
        assert answers[-1] == ids_of(LocalSampler(runtime.learner.policy, 1000).sample(GREEDY, LIMITS))
        names += adapters_on(servers[0])
    assert len(set(names)) == len(names) == 3
    assert answers[0] != answers[1] != answers[2]
    runtime.sampler.engine.close()
    assert adapters_on(servers[0]) == []


def test_a_resumed_run_unloads_what_it_left_and_no_other_runs_adapter(on, start, run, servers, model_folder, tmp_path):
    start(on()).sampler.engine.sample(GREEDY, LIMITS)
    others, killed = adapters_on(servers[0]), make_job(model_folder, tmp_path / "run", counting_rollouts([], 1), **on())
    with pytest.raises(Killed), killed.folder.locked():
        killed.run()
    (left,), seen = set(adapters_on(servers[0])) - set(others), []

    def verify(runtime, *tables):
        seen.extend([] if runtime.is_scoring else adapters_on(servers[0]))
        return TEXT_STAGES.verify(runtime, *tables)

    run(on(), stages=replace(TEXT_STAGES, verify=verify))
    killed.close()
    assert left not in seen
    assert len(seen) == 4
    assert adapters_on(servers[0]) == others


def test_a_replay_leaves_the_adapter_of_its_run_on_the_server(on, run, servers):
    with closing(job := run(on())):
        job.runtime.sampler.engine.sample(GREEDY, LIMITS)
        held = adapters_on(servers[0])
        Replay(job.folder, 1, job.plan, job.plan.kind.stages).rollout()
        assert held
        assert set(held) <= set(adapters_on(servers[0]))


def test_more_prompt_tokens_than_a_server_takes_at_once_do_not_end_it(on, start, servers):
    rng, runtime = Random(0), start(on(vllm={"retries": 0}))
    requests = [Request(tuple(rng.choices(range(3, 400), k=450)), 1, seed) for seed in range(32)]
    assert len(runtime.sampler.engine.sample(requests, Limits(2))) == 32
    assert servers[0].is_running


def test_neighbouring_seeds_do_not_repeat_each_others_samples(on, start):
    groups = start(on()).sampler.engine.sample([Request(PROMPTS[0], 4, seed) for seed in range(3)], LIMITS)
    assert len({tuple(ids) for group in ids_of(groups) for ids in group}) == 12


@pytest.mark.parametrize("limits", [Limits(30, stop=("e",)), Limits(30, 5, ("QQ", "ZZ", "JJ", "XX", "e", "a"))])
def test_answers_end_where_the_local_samplers_would(on, start, limits):
    runtime = start(on())
    ending, answers = (
        StoppingCriteria(runtime.learner.policy, limits),
        [each for group in runtime.sampler.engine.sample(REQUESTS, limits) for each in group],
    )
    assert "stop_text" in {each.stop_reason for each in answers}
    for each in answers:
        reasons = [ending.reason(each.ids[: end + 1]) for end in range(len(each.ids))]
        assert reasons == ["length"] * (len(each.ids) - 1) + [each.stop_reason]
        assert len(each.ids) > limits.min_new_tokens
        assert each.stop_reason != "length" or len(each.ids) == 30


def test_truncation_shapes_the_samples_and_not_their_log_probabilities(on, start):
    runtime, requests = start(on()), [replace(each, top_k=1) for each in REQUESTS]
    groups = runtime.sampler.engine.sample(requests, LIMITS)
    assert ids_of(groups) == [group * 4 for group in ids_of(runtime.sampler.engine.sample(GREEDY, LIMITS))]
    assert largest_gap(runtime.learner.policy, requests, groups) < 1e-4


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "sdpo"])
def test_a_token_that_the_sampler_favoured_less_counts_more_up_to_the_cap(on, start, algorithm):
    alone = {"ppo": {"value_coef": 0, "entropy_coef": 0}}.get(algorithm, {})
    runtime = start(on(algorithm={"name": algorithm, "beta": 0, **alone}, training={"minibatches": 1}))
    update(runtime.learner.policy)
    batch = one_batch(runtime).to_pylist()

    def gradient(ratio):
        shift = torch.tensor(ratio).log().item()
        rows = [row | {"sampler_logprobs": [value - shift for value in row["sampler_logprobs"]]} for row in batch]
        found = gradient_of(runtime, make_table("batch", rows))
        return found["gradient"], found["truncated_share"]

    exact, _ = gradient(1.0)
    for ratio, weight, truncated in [(0.5, 0.5, 0), (1.5, 1.5, 0), (5.0, 2, 1)]:
        found, share = gradient(ratio)
        assert relative_gap(found, weight * exact) < 1e-3
        assert share == truncated


def test_a_run_samples_and_scores_on_the_server_alone_and_stores_no_key(on, run, monkeypatch, caplog, tmp_path):
    monkeypatch.delattr(LocalSampler, "sample")
    with caplog.at_level("DEBUG"):
        job = run(on(sampler={"temperature": 0.7}))
    assert "The sampler is vllm, since sampler.vllm.urls is given." in caplog.text
    assert all(0 < row["mean_logprob_gap"] <= row["logprob_gap"] < 1e-3 for row in rows_of(job, "metrics"))
    assert KEY not in caplog.text
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(("key", "said"), [("", "needs a key"), ("wrong-7c1", "refuses the key"), ("é\x01", "cannot")])
def test_a_missing_or_wrong_key_is_refused_and_not_shown(on, start, monkeypatch, key, said):
    runtime = start(on())
    monkeypatch.setenv("VLLM_API_KEY", key)
    with pytest.raises(InputError, match=said) as refusal:
        runtime.sampler.engine.sample(GREEDY, LIMITS)
    assert not key or key not in str(refusal.value)


def test_a_server_reads_weights_under_its_own_name_for_the_shared_folder(on, start, tmp_path):
    (tmp_path / "mounted").symlink_to(tmp_path / "shared")
    folders = {"folder": str(tmp_path / "shared"), "folder_on_server": str(tmp_path / "mounted")}
    assert start(on(vllm=folders)).sampler.engine.sample(GREEDY, LIMITS)
    with pytest.raises(InputError, match=r"must be able to read sampler\.vllm\.folder"):
        start(on(vllm=folders | {"folder_on_server": str(tmp_path / "absent")})).sampler.engine.sample(GREEDY, LIMITS)


def test_with_overlap_a_round_is_sampled_from_the_weights_before_the_last_rounds_updates(on, run):
    job = run(on(rounds=4, sampler={"overlap": True}, training={"learning_rate": 0.03, "warmup_updates": 0}))
    metrics = rows_of(job, "metrics")
    assert [row["updates"] for row in metrics] == [2] * 4
    assert {(row["round"], row["policy_version"]) for row in rows_of(job, "rollouts")} == {
        (1, 0),
        (2, 0),
        (3, 2),
        (4, 4),
    }
    assert [row["mean_logprob_gap"] > 0.01 for row in metrics] == [False, True, True, True]


def cached_tokens_on(server):
    metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
    return float(re.search(r"^vllm:prefix_cache_hits_total\S* (\S+)", metrics, re.MULTILINE)[1])


def test_episodes_load_the_weights_once_and_go_on_from_a_servers_cache(on, start, servers, monkeypatch):
    runtime, real, loaded = start(on(*servers)), Server.hold, []
    sampler, policy, gaps = runtime.sampler.engine, runtime.learner.policy, []
    play(sampler, turns=2, prompts=PROMPTS[:2])
    update(policy)

    def sample(requests, limits, real=sampler.sample):
        groups = real(requests, limits)
        gaps.append(largest_gap(policy, requests, groups))
        return groups

    monkeypatch.setattr(sampler, "sample", sample)
    monkeypatch.setattr(Server, "hold", lambda server, snapshot: loaded.append(server.url) or real(server, snapshot))
    before = list(map(cached_tokens_on, servers))
    play(sampler, prompts=PROMPTS[:2], temperature=0.6)
    assert len(gaps) == 5
    assert max(gaps) < 1e-3
    assert sorted(loaded) == sorted(server.url for server in servers)
    # Each has a group's 11 later turns, whose prompts fill two blocks of 32 tokens.
    assert all(cached_tokens_on(server) - earlier >= 11 * 64 for server, earlier in zip(servers, before, strict=True))


def test_a_run_on_an_environment_trains_on_what_a_server_sampled(on, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_worlds()
    job = run(on(rounds=2, tasks={"sources": ["worlds.py:Walk"]}, sampler={"max_new_tokens": 3, "stop": []}))
    for row in read_whole_table(job.folder, "metrics").to_pylist()[1:]:
        assert row["updates"] > 0
        assert row["mean_turns"] > 2
        assert row["mean_logprob_gap"] < 1e-3


def test_retries_are_bounded(on, start):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        runtime = start(on(vllm={"urls": [f"http://127.0.0.1:{deaf.getsockname()[1]}"], "retries": 1}))
        with pytest.raises(RunError, match=r"No vLLM server answered, in 2 tries.*ConnectError"):
            runtime.sampler.engine.sample(GREEDY, LIMITS)


def test_the_share_of_a_server_that_hangs_goes_to_the_other(on, start, servers, monkeypatch, caplog):
    runtime, real, frozen = start(on(*servers, vllm={"timeout": 8})), Server.complete, processes_of(servers[1])

    def complete(server, *given):
        for process in frozen if server.url == servers[1].url else ():
            process.suspend()
        return real(server, *given)

    runtime.sampler.engine.sample(GREEDY, LIMITS)
    monkeypatch.setattr(Server, "complete", complete)
    try:
        answers = runtime.sampler.engine.sample(GREEDY, LIMITS)
    finally:
        for process in frozen:
            process.resume()
    assert f"{servers[1].url} failed: it did not answer within 8 s" in caplog.text
    assert ids_of(answers) == ids_of(LocalSampler(runtime.learner.policy, 1000).sample(GREEDY, LIMITS))


def test_with_one_of_two_servers_killed_during_a_round_no_group_is_lost_or_doubled(
    on, run, servers, monkeypatch, caplog
):
    settings = on(*servers, vllm={"concurrency": 2}, training={"prompts_per_round": 12})
    unbroken, rounds, taken, real = run(settings, "unbroken"), [], [], Server.complete

    async def complete(server, *given):
        choices = await real(server, *given)
        if rounds == [1, 2] and server.url == servers[1].url:
            taken.append(choices)
            for process in processes_of(servers[1]) if len(taken) == 1 else ():
                process.kill()
        return choices

    monkeypatch.setattr(Server, "complete", complete)
    broken = run(settings, stages=counting_rollouts(rounds))
    assert taken
    assert caplog.text.count(f"{servers[1].url} failed") == 1
    found, expected = (
        [(row["round"], row["group"], row["sample"], row["completion_ids"]) for row in rows_of(job, "rollouts")]
        for job in (broken, unbroken)
    )
    assert len(found) == 3 * 12 * 4
    assert found == expected


def test_a_run_resumes_on_a_restarted_server_and_draws_what_an_unbroken_one_does(on, run, servers):
    unbroken, rounds = run(on(), "unbroken"), []
    with pytest.raises(Killed):
        run(on(), stages=counting_rollouts(rounds, kill_after=2))
    servers[0].stop()
    resumed = run(on(), stages=counting_rollouts(rounds))
    assert rounds == [1, 2, 3]
    assert [row["completion_ids"] for row in rows_of(resumed, "rollouts")] == [
        row["completion_ids"] for row in rows_of(unbroken, "rollouts")
    ]
    torch.testing.assert_close(
        resumed.runtime.learner.policy.weights(), unbroken.runtime.learner.policy.weights(), atol=1e-4, rtol=0
    )
