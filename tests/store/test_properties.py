"""Seeded property tests of the data order and of the store's readers."""

import contextlib
import json
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import expkit as ek
from expkit.job.data.order import EpochOrder, permutation, rank_slice
from expkit.store.fs import append_record, read_records
from expkit.store.journal import append_journal
from expkit.store.logs import LogTail
from expkit.store.metrics import RECORD, Curves, MetricWriter
from expkit.store.run_folder import RunFolder
from expkit.store.status import Status, read_status, write_status
from expkit.train.data import TokenBatches

seeds = st.integers(0, 2**64)


@given(st.integers(1, 200), st.integers(1, 8), st.integers(1, 5), seeds, st.booleans())
def test_ranks_share_each_global_batch_and_an_epoch_has_each_sample_once(size, per_rank, ranks, seed, drop_last):
    epoch = EpochOrder(permutation(size, seed, 3), 0, per_rank * ranks, drop_last)
    seen = []
    for batch in map(epoch.batch, range(len(epoch))):
        parts = [rank_slice(batch, rank, ranks) for rank in range(ranks)]
        assert all(parts) and {i for part in parts for i in part} == set(batch)
        assert sum(map(len, parts)) == max(len(batch), ranks)
        seen += batch
    assert len(set(seen)) == len(seen) == (size - size % (per_rank * ranks) if drop_last else size)


@given(st.integers(1, 200), st.integers(1, 20), st.integers(1, 20), st.integers(0, 30), seeds)
def test_resuming_goes_on_with_the_same_samples_at_any_batch_size(size, before, after, steps, seed):
    first = EpochOrder(order := permutation(size, seed, 0), 0, before)
    steps = min(steps, len(first))
    rest = EpochOrder(permutation(size, seed, 0), first.offset(steps), after)
    batches = [*map(first.batch, range(steps)), *map(rest.batch, range(len(rest)))]
    assert [i for batch in batches for i in batch] == list(order)


def test_order_is_fixed_for_good():
    assert (
        permutation(8, seed=0, epoch=0).tolist() == [7, 1, 0, 4, 2, 6, 5, 3] != permutation(8, seed=0, epoch=1).tolist()
    )


@given(st.lists(st.integers(1, 50), min_size=1, max_size=80), st.integers(50, 300), st.integers(1, 10))
def test_token_batches_keep_the_budget_and_lose_nothing(lengths, budget, buckets):
    batches = list(sampler := TokenBatches(lengths, budget, buckets))
    assert len(batches) == len(sampler) and sorted(i for b in batches for i in b) == list(range(len(lengths)))
    assert all(len(batch) * max(lengths[i] for i in batch) <= budget for batch in batches)


@contextlib.contextmanager
def empty_run():
    with tempfile.TemporaryDirectory() as path:
        (folder := RunFolder(path)).make_subfolders()
        folder.write_info(config="", pins={})
        yield folder


values = st.floats(-1e6, 1e6)


@given(
    st.lists(st.tuples(st.integers(0, 20), st.lists(st.tuples(values, values), max_size=10)), min_size=1, max_size=5)
)
def test_live_and_fresh_readers_see_the_surviving_history(attempts):
    with empty_run() as folder:
        live, expected = Curves(folder), []
        for attempt, (kept, steps) in enumerate(attempts):
            del expected[kept:]
            append_journal(folder, {"attempt": attempt, "step": len(expected) + 1, "code": 0})
            writers = [MetricWriter(folder, attempt, rank, 0.0) for rank in range(2)]
            for pair in steps:
                expected.append(sum(pair) / 2)
                for writer, value in zip(writers, pair, strict=True):
                    writer.write([len(expected)], ["x"], [value], [0.0])
                    live.update()
        live.update()
        for table in (live.frame(), ek.open_run(folder.path).metrics()):
            assert list(table.index) == list(range(1, len(expected) + 1))
            assert list(table.get("x", [])) == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 5 * RECORD.itemsize), st.integers(0, 100))
def test_half_written_metrics_read_as_their_whole_records(cut, zeros):
    with empty_run() as folder:
        append_journal(folder, {"attempt": 0, "step": 1, "code": 0})
        (writer := MetricWriter(folder, 0, 0, 0.0)).write(range(1, 6), ["x"] * 5, np.arange(5.0), [0.0] * 5)
        data = writer.path.read_bytes()
        writer.path.write_bytes(data[:cut])
        (curves := Curves(folder)).update()
        assert len(curves.frame()) == cut // RECORD.itemsize
        writer.path.write_bytes(data + bytes(zeros))  # a power cut can leave zeros at the end
        curves.update()
        assert list(curves.frame()["x"]) == [0, 1, 2, 3, 4]


@given(st.integers(0, 300), st.binary(max_size=20))
def test_damaged_status_reads_as_lost(cut, garbage):
    with empty_run() as folder:
        write_status(folder, Status(state="running", step=7))
        folder.status.write_bytes(folder.status.read_bytes()[:cut] + garbage)
        assert read_status(folder).state == ek.open_run(folder.path).status == "lost"


@given(st.lists(st.dictionaries(st.text(), st.text()), max_size=4), st.integers(1, 30))
def test_torn_journal_line_costs_only_itself(records, cut):
    with empty_run() as folder:
        for entry in records:
            append_record(folder.journal, entry, durable=False)
        with folder.journal.open("a") as file:
            file.write(json.dumps({"torn": "x" * 30})[:cut])
        append_record(folder.journal, {"after": 1}, durable=False)
        assert read_records(folder.journal) == [*records, {"after": 1}]


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\n"))), st.integers(1, 9))
def test_log_is_read_in_whole_lines_however_it_arrives(lines, size):
    with empty_run() as folder:
        data, tail, seen = "".join(f"{line}\n" for line in lines).encode(), LogTail(folder, 0), []
        for start in range(0, len(data), size):
            with (folder.logs / "rank0.log").open("ab") as file:
                file.write(data[start : start + size])
            seen += tail.read()
        assert seen == lines
