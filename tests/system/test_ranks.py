"""Two real CPU ranks do what one does, under DDP and FSDP."""

import json
import os
import sys

import pyarrow.parquet as pq
import pytest
import torch
from gradients import gradient_of
from on_two_ranks import CASES, logprobs_asked_of, play_turns, runtime_for
from safetensors.torch import load_file
from tiny import BY_LENGTH, command, files_of, has_an_e, one_batch, relative_gap, tiny_settings, write_pipelines
from turns import Played, assert_same_episodes

pytestmark = pytest.mark.slow
TWO_RANKS = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)


@pytest.fixture(scope="module", autouse=True)
def without_gpus():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="module")
def launched(model_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    result = command(
        *TWO_RANKS,
        "tests/support/on_two_ranks.py",
        model_folder,
        out,
        program="torchrun",
        timeout=600,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert result.returncode == 0, result.stderr
    return out


@pytest.mark.parametrize(("parallel", "algorithm", "groups"), CASES)
def test_two_ranks_give_one_ranks_samples_and_gradient(
    launched, model_folder, use_verifier, parallel, algorithm, groups
):
    use_verifier(has_an_e)
    name, alone = f"{parallel}-{algorithm}-{groups}", runtime_for(model_folder, parallel, algorithm, groups)
    batch, shared = pq.read_table(launched / f"{name}.parquet"), load_file(launched / f"{name}.safetensors")
    assert batch["completion_ids"].to_pylist() == one_batch(alone)["completion_ids"].to_pylist()
    assert (
        len(batch["group"].unique()) == 1 if groups == 1 else len({*map(len, batch["completion_ids"].to_pylist())}) > 1
    )

    expected = gradient_of(alone, batch) | {"logprobs": logprobs_asked_of(alone, batch)}
    assert relative_gap(shared.pop("gradient"), expected.pop("gradient")) < 1e-5
    whole = sum(each.numel() for each in alone.learner.policy.model.parameters())
    assert (shared.pop("held") < whole) == (parallel == "fsdp")
    torch.testing.assert_close(shared, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_play_one_ranks_episodes_and_each_keeps_its_groups(launched, model_folder, parallel):
    shared = json.loads((launched / f"{parallel}-turns.json").read_text())
    alone = json.loads(json.dumps(play_turns(runtime_for(model_folder, parallel, "grpo", 1))))
    episodes, expected = ([Played(**each) for each in played["episodes"]] for played in (shared, alone))
    assert_same_episodes(episodes, expected)
    assert (shared["copies"], shared["capacity"]) == (1, 2 * alone["capacity"])
    if parallel == "ddp":
        # The second group begins while the first rank is busy, and the third while both are.
        own = (
            [each.text for each in episodes if each.group in (0, 2)],
            [each.text for each in episodes if each.group == 0],
        )
        counts = [len({tuple(text[:end]) for text in texts for end in range(1, len(text))}) for texts in own]
        assert shared["tokens"] in counts


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_resume_exactly(launched, parallel):
    resumed = files_of(launched / f"{parallel}-resumed")
    assert resumed == files_of(launched / f"{parallel}-unbroken")
    assert json.loads(resumed["training.json"]).items() >= {"ranks": 2, "rounds": 6}.items()


def test_a_run_that_torchrun_began_is_finished_by_accelerate_as_an_unbroken_one(model_folder, tmp_path):
    write_pipelines(tmp_path, tiny=tiny_settings(model_folder, rounds=4, **BY_LENGTH))
    run, accelerate = (
        ("-m", "verigrad", "run", "tiny", "--no-prefect", "--out"),
        ("launch", "--multi_gpu", "--num_processes", 2),
    )
    for program, *arguments in [
        ("torchrun", *TWO_RANKS, *run, "unbroken"),
        ("torchrun", *TWO_RANKS, *run, "resumed", "--set", "rounds=2"),
        ("accelerate", *accelerate, *run, "resumed"),
    ]:
        result = command(*arguments, cwd=tmp_path, program=program, timeout=300)
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("Report:") == 1
    assert "Resuming after round 2" in result.stderr
    assert files_of(tmp_path / "resumed") == files_of(tmp_path / "unbroken")
    assert json.loads((tmp_path / "resumed/training.json").read_text())["ranks"] == 2
