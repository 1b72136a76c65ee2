"""Play made-up episodes on a sampler, in lockstep."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from verigrad.model.sampler import Limits, Request

EXAMPLES = tuple(range(100, 140))
PROMPTS = [(*EXAMPLES, 10 + group, 20 + group, 28) for group in range(3)]
LIMITS = Limits(4)


@dataclass
class Played:
    group: int
    member: int
    text: tuple[int, ...]
    logprobs: list[float] = field(default_factory=list)


def play(sampler, *, holding=True, turns=4, size=4, limits=LIMITS, prompts=PROMPTS, after_turn=None, **shaping):
    """Group g begins in turn g. Odd members are told something else than even ones, and the first ends a turn early."""
    episodes, running = [], []
    with sampler.holding() if holding else nullcontext():
        for turn in range(turns + len(prompts) - 1):
            requests = [
                Request(
                    (*each.text, 30 + turn, *[[40], [41] * 8][each.member % 2], 28),
                    1,
                    1000 * turn + 100 * each.group + each.member,
                    known=len(each.text),
                    group=each.group,
                )
                for each in running
            ]
            if turn < len(prompts):
                requests.append(Request(prompts[turn], size, turn, group=turn))
                begun = [Played(turn, member, ()) for member in range(size)]
                episodes, running = episodes + begun, running + begun
            groups = sampler.sample([replace(each, **shaping) for each in requests], limits)
            answers = [(request, each) for request, group in zip(requests, groups, strict=True) for each in group]
            for episode, (request, completion) in zip(running, answers, strict=True):
                episode.text = (*request.prompt_ids, *completion.ids)
                episode.logprobs += completion.logprobs
            ended = [each for each in running if turn - each.group + (each.member == 0) >= turns - 1]
            sampler.forget(each.text for each in ended)
            running = [each for each in running if each not in ended]
            if after_turn:
                after_turn(turn)
    return episodes


def assert_same_episodes(found, expected, tolerance=1e-4):
    assert [each.text for each in found] == [each.text for each in expected]
    for one, other in zip(found, expected, strict=True):
        assert max(abs(a - b) for a, b in zip(one.logprobs, other.logprobs, strict=True)) < tolerance
