"""What the vLLM sampler asks of its servers in a hold. They are stand-ins, which sample with a model of their own."""

from collections import Counter, defaultdict
from contextlib import closing

import pytest
from safetensors.torch import load_file
from tiny import tiny_settings
from turns import assert_same_episodes, play

from verigrad.model.loading import load_policy
from verigrad.model.sampler import Limits, LocalSampler, Request
from verigrad.model.vllm import client
from verigrad.model.vllm.client import Choice, Server, UnavailableError
from verigrad.model.vllm.remote import VllmSampler
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import RunError

FIRST, SECOND = URLS = ["http://first.invalid", "http://second.invalid"]
PLAYED = {"turns": 3, "size": 2, "temperature": 0, "limits": Limits(2)}


class StandIns:
    """Servers that reload whole weights. Nothing is sent over a network."""

    def __init__(self, config, monkeypatch):
        self.policies = {url: load_policy(config) for url in URLS}
        self.loads, self.refusals, self.groups, self.dead = Counter(), Counter(), defaultdict(set), set()

        async def hold(server, snapshot):
            self._refuse_if_dead(server)
            self.loads[server.url] += 1
            self.policies[server.url].load_weights(load_file(f"{snapshot.path_on_server}/model.safetensors"))
            return "base"

        async def complete(server, _, body):
            self._refuse_if_dead(server)
            request = Request(body["prompt"], body["n"], body["seed"], body["temperature"])
            limits = Limits(body["max_tokens"], body["min_tokens"])
            (group,) = LocalSampler(self.policies[server.url], 1000).sample([request], limits)
            self.groups[server.url].add(body["prompt"][40])
            return [
                Choice(index=n, token_ids=each.ids, logprobs={"token_logprobs": each.logprobs}, finish_reason="length")
                for n, each in enumerate(group)
            ]

        async def send(*_, **__):
            raise UnavailableError("it is a stand-in")

        for name, method in {"hold": hold, "complete": complete, "_send": send}.items():
            monkeypatch.setattr(Server, name, method)

    def _refuse_if_dead(self, server):
        if server.url in self.dead:
            self.refusals[server.url] += 1
            raise UnavailableError("it is dead")


@pytest.fixture
def config(model_folder):
    settings = tiny_settings(model_folder, lora={"enabled": False}, sampler={"vllm": {"urls": URLS, "concurrency": 1}})
    return TextPipeline.model_validate(settings)


@pytest.fixture
def policy(config):
    policy = load_policy(config)
    policy.load_weights({name: 1.5 * value for name, value in policy.weights().items()})
    return policy


@pytest.fixture
def servers(config, monkeypatch):
    return StandIns(config, monkeypatch)


@pytest.fixture
def sampler(policy, config, servers):
    with closing(VllmSampler(policy, config, None)) as sampler:
        yield sampler


def test_weights_are_hashed_loaded_and_checked_once_and_a_group_keeps_to_one_server(
    sampler, policy, servers, monkeypatch
):
    hashed, checked, real_hash, real_check = [], [], client._hash_weights, sampler._trainers_logprobs
    monkeypatch.setattr(client, "_hash_weights", lambda policy: hashed.append(1) or real_hash(policy))
    monkeypatch.setattr(sampler, "_trainers_logprobs", lambda answers: checked.append(1) or real_check(answers))
    seen = []
    episodes = play(
        sampler, after_turn=lambda _: seen.append((len(checked), sum(map(len, servers.groups.values())))), **PLAYED
    )
    assert_same_episodes(episodes, play(LocalSampler(policy, 1000), **PLAYED))
    assert (len(hashed), servers.loads) == (1, {FIRST: 1, SECOND: 1})
    # Two servers, and three groups.
    assert seen[-1] == (2, 3)


def test_with_truncation_every_turn_has_the_trainers_log_probabilities(sampler, policy, monkeypatch):
    real = Server.complete

    async def complete(server, model, body):
        choices = await real(server, model, body)
        for choice in choices if body["top_k"] else ():
            choice.logprobs.token_logprobs = [0.0] * len(choice.token_ids)
        return choices

    monkeypatch.setattr(Server, "complete", complete)
    assert_same_episodes(play(sampler, top_k=1, **PLAYED), play(LocalSampler(policy, 1000), **PLAYED))


def test_the_groups_of_a_lost_server_move_and_it_is_left_alone_until_the_next_hold(sampler, policy, servers):
    episodes = play(sampler, after_turn=lambda turn: servers.dead.add(SECOND) if turn == 1 else None, **PLAYED)
    assert_same_episodes(episodes, play(LocalSampler(policy, 1000), **PLAYED))
    assert servers.refusals == {SECOND: 1}
    servers.dead.clear()
    play(sampler, **PLAYED)
    assert servers.loads == {FIRST: 2, SECOND: 2}


def test_a_server_that_lost_its_weights_between_turns_stops_the_run(sampler, servers):
    served = servers.policies[SECOND]
    with pytest.raises(RunError, match=f"{SECOND} samples from another policy"):
        play(
            sampler,
            after_turn=lambda turn: served.load_weights(served.initial_weights) if turn == 2 else None,
            **PLAYED,
        )
