"""Graphs with collectives. Each rank compares its own values with eager's, and reports its code."""

import functools

import gather_cases
import parallel_cases
import pytest
import torch.distributed as dist
import training_cases
from ranks import Ranks

pytestmark = pytest.mark.skipif(
    not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo"
)

ROTATES_FIRST = ["norm_rope", "gather"]
GATHERS_FIRST = ["gather"] * 3 + ["norm_rope"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    started = Ranks(tmp_path_factory.mktemp("ranks"))
    yield started
    started.stop()


@pytest.fixture
def on_both(ranks):
    def run(function, *args):
        first, second = ranks.run(function, *args)
        assert first == second
        return first

    return run


@pytest.fixture
def rotating(on_both):
    return functools.partial(on_both, gather_cases.rotating_shards)


@pytest.mark.slow
def test_ulysses_in_the_blocks_of_wan(on_both):
    ops, exchanges = on_both(parallel_cases.run_ulysses, "wan", False)
    assert ops == ["adaln", "norm_rope_", "adaln_", "norm_rope_", "adaln_"]
    assert exchanges == 4


@pytest.mark.slow
def test_ulysses_in_the_whole_of_flux(on_both):
    ops, exchanges = on_both(parallel_cases.run_ulysses, "flux", True)
    assert sum(op.startswith("norm_rope") for op in ops) == 2  # one for each block
    assert exchanges == 8


def test_tensor_parallel_heads_fuse(on_both):
    assert on_both(parallel_cases.run_tensor_parallel, False) == (
        ["adaln", "norm_rope_", "adaln"],
        1,
    )


@pytest.mark.slow
def test_a_norm_across_sharded_heads_is_not_local(on_both):
    assert on_both(parallel_cases.run_tensor_parallel, True) == (["adaln", "adaln"], 0)


@pytest.mark.slow
def test_a_statistic_that_is_reduced_by_hand_is_not_local(on_both):
    assert on_both(parallel_cases.run_norm_reduced_by_hand) == ([], 0)


def test_what_a_collective_uses_is_not_written(on_both):
    cases = parallel_cases.IN_USE
    assert on_both(parallel_cases.run_beside_collectives, cases) == ["norm_rope"] * len(cases)


@pytest.mark.slow
def test_what_a_collective_takes_afterwards_is_written(on_both):
    assert on_both(parallel_cases.run_beside_collectives, parallel_cases.FREE) == [
        "norm_rope_",
        "norm_rope",
    ]


def test_collectives_keep_their_order_beside_a_rank_that_does_not_fuse(ranks):
    assert ranks.run(parallel_cases.run_interleaved_collectives) == [
        ["norm_rope", "all_reduce", "all_gather_into_tensor", "norm_rope"],
        ["all_reduce", "all_gather_into_tensor"],
    ]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_keys_are_rotated_before_they_are_gathered(rotating, dynamic):
    assert rotating(gather_cases.run_attention, dynamic) == ["norm_rope", "gather", "gather"]


@pytest.mark.slow
def test_bfloat16_keys_with_float32_tables(rotating):
    assert rotating(gather_cases.run_in_bfloat16) == ROTATES_FIRST


def test_a_rank_with_a_cold_cache_agrees_with_a_warm_one(ranks):
    code = ["norm_rope", "gather", "gather"]
    assert ranks.run(gather_cases.rotating_shards, gather_cases.run_with_one_cold_cache) == [
        (code, 1),
        (code, 0),
    ]


@pytest.mark.slow
def test_each_spelling_of_the_gather_and_the_rotation(rotating):
    found = rotating(gather_cases.run_together, gather_cases.MOVABLE)
    assert found.count("gather") == len(gather_cases.MOVABLE) + 2  # two of them rotate twice


def test_the_dynamic_size_of_a_gathered_table_is_still_known(rotating):
    assert rotating(gather_cases.run_with_the_size_of_a_table) == ROTATES_FIRST


@pytest.mark.slow
def test_gathers_that_are_needed_stay(rotating):
    found = rotating(gather_cases.run_together, gather_cases.FIXED)
    assert found.count("gather") == 3 * len(gather_cases.FIXED)


@pytest.mark.slow
def test_dtensors_that_are_made_whole(rotating):
    assert rotating(gather_cases.run_dtensors) == ROTATES_FIRST


@pytest.mark.slow
def test_strides_may_differ_between_ranks(ranks):
    for found in ranks.run(gather_cases.rotating_shards, gather_cases.run_with_other_strides):
        assert [step.rstrip("_") for step in found] == ROTATES_FIRST


def test_collectives_stay_as_they_are_by_default(on_both):
    assert on_both(gather_cases.run_plainly) == GATHERS_FIRST


def test_options_hold_the_flag_too(rotating):
    assert rotating(gather_cases.run_with_options) == ROTATES_FIRST


@pytest.mark.slow
def test_training_keeps_its_gathers_and_has_eager_gradients(rotating):
    assert rotating(gather_cases.run_training).count("gather") == 3


@pytest.mark.slow
@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_data_parallel_training_is_fused_and_has_eager_gradients(on_both, way):
    assert on_both(training_cases.run_data_parallel, way) == [
        "adaln_backward",
        "norm_rope_backward",
    ]


def test_sites_of_dtensors_are_fused_in_training(on_both):
    assert on_both(training_cases.run_dtensors) == {
        "heads": ["norm_rope_backward"],
        "tokens, with whole tables": ["norm_rope_backward"],
        "a local rotation": ["norm_rope_backward"],
        "a local gain": ["norm_rope_backward"],
        "a stream by tokens": ["adaln_backward"],
        "a whole stream": ["adaln_backward"],
        "uneven heads": [],
        "channels": [],
    }
