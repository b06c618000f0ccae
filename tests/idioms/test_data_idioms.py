"""Data pipelines as other projects build them, with the real libraries. A sample is its own number, or holds it.

In a sound one, each epoch and an evaluation have the samples that plain iteration in one process gives, a resume gives
the same batches, and there is no note. Any other must get a note that names the cause.
"""

import io
import itertools
import json
import os
import random
import re
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPO, train_again_from
from idiom_tools import PlainJob, name_of, table
from torch.utils import data as tud
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import expkit as ek

IDIOMS, idiom = table()
ALL = list(range(48))
WHOLE = {"batch_size": 12, "drop_last": False}


class Files(Dataset):
    def __init__(self, numbers):
        self.paths = [f"images/{number}.png" for number in numbers]
        self.labels = [0] * len(self.paths)
        self.cache = [None] * len(self.paths)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.cache[index] = int(Path(self.paths[index]).stem)
        return self.cache[index]


# Data that can be indexed


@idiom(ranks=3)
def dataset_that_fills_a_cache(job):
    return Files(ALL), WHOLE


@idiom(ranks=2)
def file_list_sliced_by_rank(job):
    return Files(ALL[job.rank :: job.world_size]), WHOLE


@idiom(ranks=2, samples=47)
def odd_number_of_samples_sliced_by_rank(job):
    return Files(range(job.rank, 47, job.world_size)), WHOLE


@idiom(ranks=2)
def index_computed_from_the_rank(job):
    class Strided(Dataset):
        def __init__(self):
            self.rows, self.rank, self.ranks = np.arange(48), job.rank, job.world_size

        def __len__(self):
            return len(self.rows) // self.ranks

        def __getitem__(self, index):
            return self.rows[index * self.ranks + self.rank]

    return Strided(), WHOLE


@idiom(ranks=2, note="`shard` of the Remote differs between the ranks.*sharded=True")
def shard_that_only_a_number_tells(job):
    class Remote(Dataset):
        def __init__(self):
            self.shard = job.rank

        def __len__(self):
            return 24

        def __getitem__(self, index):
            return 24 * self.shard + index

    return Remote(), WHOLE


@idiom(ranks=2)
def same_files_on_each_nodes_own_disk(job):
    class Options(dict):
        __getattr__ = dict.__getitem__

    data = Files(ALL)
    data.paths = [f"node{job.rank}/{path}" for path in data.paths]
    data.rank, data.tokens, data.options = job.rank, np.arange(1000), Options(size=3)
    return data, WHOLE


@idiom(ranks=2)
def data_frame_sliced_by_rank(job):
    import pandas as pd

    class Rows(Dataset):
        def __init__(self):
            self.frame = pd.DataFrame({"number": ALL}).iloc[job.rank :: job.world_size].reset_index(drop=True)

        def __len__(self):
            return len(self.frame)

        def __getitem__(self, index):
            return self.frame.number[index]

    return Rows(), WHOLE


@idiom(ranks=2)
def one_file_per_rank(job):
    class Shard(Dataset):
        def __init__(self):
            self.path = Path(f"shard{job.rank}of{job.world_size}.npy")
            np.save(self.path, ALL[job.rank :: job.world_size])

        def __len__(self):
            return 48 // job.world_size

        def __getitem__(self, index):
            return np.load(self.path)[index]

    return Shard(), WHOLE


@idiom(ranks=2, note="same samples, each in an order of its own")
def file_list_shuffled_with_the_rank_as_seed(job):
    return Files(random.Random(job.rank).sample(ALL, 48)), WHOLE


@idiom(ranks=2, note="differ in length, and an epoch ends with the shortest")
def shards_of_very_different_sizes(job):
    return Files([range(12), range(12, 48)][job.rank]), WHOLE


@idiom(ranks=2)
def set_epoch_under_concat_subset_and_an_own_wrapper(job):
    class Rolling(Dataset):
        epoch = None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 24

        def __getitem__(self, index):
            return (index + self.epoch) % 24 if self.epoch == job.epoch else -1

    class Offset:
        def __init__(self, inner):
            self._source = inner

        def __len__(self):
            return len(self._source)

        def __getitem__(self, index):
            return self._source[index] + 24

    first, second = Rolling(), Rolling()
    if isinstance(job, PlainJob):
        first.epoch = second.epoch = 0
    return tud.ConcatDataset([tud.Subset(first, range(24)), Offset(second)]), {**WHOLE, "evaluate": False}


@idiom(note=r"`data\.rng` \(random generator\) changes")
def augmentation_from_a_generator_of_its_own(job):
    class Noisy(Files):
        def __getitem__(self, index):
            return index + 0 * int(self.rng.integers(9))

    data = Noisy(ALL)
    data.rng = np.random.default_rng(0)
    return data, WHOLE


@idiom(note=r"`data\.rng` is a random generator.*workers? .*repeat each other")
def generator_copied_into_each_worker(job):
    data, options = augmentation_from_a_generator_of_its_own(job)
    return data, {**options, "num_workers": 2}


@idiom(note="Step 7 was trained again, and the data differed", when="resume")
def augmentation_seeded_by_the_system(job):
    class Noisy(Files):
        def __getitem__(self, index):
            return int(np.random.default_rng().integers(10**6))

    return Noisy(ALL), WHOLE


# Samplers


@idiom(ranks=2, reshuffles=True)
def distributed_sampler(job):
    sampler = tud.DistributedSampler(ALL, job.world_size, job.rank)
    return DataLoader(ALL, 12 // job.world_size, sampler=sampler), {}


@idiom(ranks=2, reshuffles=True)
def sampler_that_counts_its_own_epochs(job):
    class Counting(tud.Sampler):
        def __init__(self):
            self.passes = 0

        def __len__(self):
            return 48

        def __iter__(self):
            self.passes += 1
            return iter(random.Random(self.passes).sample(ALL, 48))

    return DataLoader(ALL, 12, sampler=Counting()), {}


@idiom(ranks=2, reshuffles=True, flat=True)
def buckets_shuffled_in_place_by_an_own_generator(job):
    class Buckets:
        def __init__(self):
            self.buckets, self.rng = [ALL[:24], ALL[24:]], np.random.RandomState(0)

        def __iter__(self):
            for bucket in self.buckets:
                self.rng.shuffle(bucket)
                yield from (bucket[:12], bucket[12:])

    return DataLoader(ALL, batch_sampler=Buckets()), {}


@idiom(once=False)
def hard_example_weights_changed_by_the_loop(job):
    sampler = tud.WeightedRandomSampler(torch.ones(48), 48)

    def each_step(numbers):
        sampler.weights[numbers] *= 0.1

    return DataLoader(ALL, 12, sampler=sampler), {"each_step": each_step}


@idiom(once=False)
def curriculum_that_reads_a_tracked_dict(job):
    job.track(curriculum=(curriculum := {"limit": 12}))

    class Easy:
        def __len__(self):
            return 48

        def __iter__(self):
            return iter(torch.randint(curriculum["limit"], (48,)).tolist())

    def each_step(numbers):
        curriculum["limit"] += 2

    return DataLoader(ALL, 12, sampler=Easy()), {"each_step": each_step}


@idiom(ranks=2, endless=True)
def infinite_sampler_that_shards_itself(job):
    class Infinite(tud.Sampler):
        def __iter__(self):
            generator = torch.Generator().manual_seed(0)
            stream = (index for _ in itertools.count() for index in torch.randperm(48, generator=generator).tolist())
            return itertools.islice(stream, job.rank, None, job.world_size)

    return DataLoader(ALL, 12 // job.world_size, sampler=Infinite()), {}


@idiom(ranks=2, endless=True, once=False)
def ten_billion_draws_with_replacement(job):
    return DataLoader(ALL, 12, sampler=tud.RandomSampler(ALL, True, 10**10)), {}


@idiom(ranks=2, note="batch size 8 is not used, because the batch sampler.*global batch is 12")
def batch_size_beside_a_batch_sampler(job):
    return ALL, {"batch_size": 8, "batch_sampler": tud.BatchSampler(ALL, 12, False)}


# Plain streams


class Lines(IterableDataset):
    def __init__(self, numbers=ALL):
        self.numbers = list(numbers)

    def __iter__(self):
        return iter(random.sample(self.numbers, len(self.numbers)))


class SplitLines(Lines):
    def __iter__(self):
        worker = get_worker_info()
        mine = self.numbers[worker.id :: worker.num_workers] if worker else self.numbers
        return iter(random.sample(mine, len(mine)))


@idiom(ranks=2, reshuffles=True)
def stream_that_ignores_its_workers(job):
    return Lines(), {**WHOLE, "num_workers": 2}


@idiom(ranks=2, reshuffles=True)
def loader_with_persistent_workers_on_a_stream_per_rank(job):
    mine = SplitLines(ALL[job.rank :: job.world_size])
    return DataLoader(mine, 12 // job.world_size, num_workers=2, persistent_workers=True), {}


@idiom(reshuffles=True)
def persistent_workers_that_count_the_epochs(job):
    class Counting(Lines):
        def __init__(self):
            self.epoch = 0

        def __iter__(self):
            self.epoch += 1
            return iter(random.Random(self.epoch).sample(ALL, 48))

    return DataLoader(Counting(), 12, num_workers=1, persistent_workers=True), {}


@idiom(ranks=2)
def range_split_in_worker_init_fn(job):
    class Range(IterableDataset):
        start, end = 0, 48

        def __iter__(self):
            return iter(range(self.start, self.end))

    def split(worker):
        data = get_worker_info().dataset
        data.start, data.end = 24 * worker, 24 * worker + 24

    return DataLoader(Range(), 12 // job.world_size, num_workers=2, worker_init_fn=split), {}


@idiom(note="2 loader workers repeat each other's samples")
def worker_id_used_for_the_seed_alone(job):
    class Seeded(IterableDataset):
        def __iter__(self):
            return iter(random.Random(get_worker_info().id).sample(ALL, 48))

    return DataLoader(Seeded(), 12, num_workers=2), {}


@idiom(ranks=2, reshuffles=True)
def files_shuffled_in_place_and_then_split_by_rank(job):
    class Shards(IterableDataset):
        def __init__(self):
            self.files = [range(start, start + 6) for start in range(0, 48, 6)]

        def __iter__(self):
            random.shuffle(self.files)
            return itertools.chain.from_iterable(self.files[job.rank :: job.world_size])

    return Shards(), {**WHOLE, "sharded": True}


@idiom(reshuffles=True)
def shuffle_buffer_with_a_generator_of_its_own(job):
    class Buffered(IterableDataset):
        def __init__(self):
            self.rng = random.Random(0)

        def __iter__(self):
            buffer = []
            for number in ALL:
                buffer.append(number)
                if len(buffer) == 10:
                    yield buffer.pop(self.rng.randrange(10))
            yield from buffer

    return Buffered(), WHOLE


@idiom(note="read again, the Clock gave other samples", when="resume")
def stream_shuffled_by_the_system(job):
    class Clock(IterableDataset):
        def __iter__(self):
            return iter(random.Random().sample(ALL, 48))

    return Clock(), WHOLE


@idiom(ranks=2, note="ranks read the same samples from the PerRank")
def whole_stream_shuffled_with_the_rank_as_seed(job):
    class PerRank(IterableDataset):
        def __iter__(self):
            return iter(random.Random(job.rank).sample(ALL, 48))

    return PerRank(), WHOLE


@idiom(ranks=3)
def uneven_streams_that_drop_nothing(job):
    return Lines([ALL[:5], ALL[5:17], ALL[17:]][job.rank] if job.world_size > 1 else ALL), WHOLE


@idiom(ranks=2, note="an epoch ends with the shortest.*drop_last=False")
def uneven_streams(job):
    return Lines([ALL[:12], ALL[12:]][job.rank]), {"batch_size": 6}


@idiom(ranks=2, note="begins alike on all ranks.*sharded=True")
def shards_that_begin_with_the_same_header(job):
    return iter([99, *ALL[job.rank :: 2]] * 3), {"batch_size": 2, "one_pass": True}


@idiom(ranks=2, samples=42)
def loader_with_an_odd_number_of_batches(job):
    return DataLoader(Lines(range(42)), 6), {}


@idiom(ranks=2)
def batch_size_given_beside_a_loader_of_a_stream(job):
    return DataLoader(Lines(), 5), {"batch_size": 12}


@idiom(ranks=2, note="batch size 12 is not used, because the Prefetching.*global batch is 8")
def batch_size_given_beside_a_loader_subclass(job):
    class Prefetching(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    return Prefetching(ALL, 4), {"batch_size": 12}


# Hugging Face datasets


def table_of(numbers):
    import datasets

    return datasets.Dataset.from_dict({"number": list(numbers)})


def by_node(job, data):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(data, job.rank, job.world_size)


@idiom(ranks=2, reshuffles=True)
def hugging_face_table_split_by_node(job):
    return by_node(job, table_of(ALL).shuffle(seed=0)).with_transform(lambda rows: rows), WHOLE


@idiom(ranks=2, reshuffles=True)
def hugging_face_stream_shuffled_and_split_by_node(job):
    return by_node(job, table_of(ALL).to_iterable_dataset(4).shuffle(seed=0, buffer_size=10)), WHOLE


@idiom(ranks=2, keeps_state=True)
def hugging_face_streams_split_and_then_interleaved(job):
    import datasets

    halves = [by_node(job, table_of(half).to_iterable_dataset(2)) for half in (ALL[:24], ALL[24:])]
    return datasets.interleave_datasets(halves, stopping_strategy="all_exhausted_without_replacement"), WHOLE


@idiom(ranks=2)
def hugging_face_stream_filtered_unevenly_with_workers(job):
    stream = table_of(range(64)).to_iterable_dataset(4).filter(lambda row: row["number"] < 48)
    return by_node(job, stream), {"batch_size": 12, "num_workers": 2}


# webdataset


def shards(count):
    """Of 48 samples in all. Each rank writes the same files."""
    for index in range(count):
        with tarfile.open(staged := f"{os.getpid()}.tar", "w") as archive:
            for number in ALL[index::count]:
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = len(text := str(number).encode())
                archive.addfile(member, io.BytesIO(text))
        os.replace(staged, f"shard{index}.tar")
    return [f"shard{index}.tar" for index in range(count)]


@idiom(ranks=2, reshuffles=True)
def webdataset_with_three_shards_on_two_ranks(job):
    import webdataset as wds

    data = wds.WebDataset(shards(3), shardshuffle=3, nodesplitter=wds.split_by_node).shuffle(20).decode()
    return data.map(lambda sample: sample["cls"]), {"batch_size": 12}


@idiom(ranks=2, reshuffles=True)
def webdataset_pipeline_shuffled_before_its_splits(job):
    import webdataset as wds

    splits = [wds.split_by_node, wds.split_by_worker]
    reading = [wds.tarfile_to_samples(), wds.decode(), wds.to_tuple("cls"), wds.batched(12 // job.world_size)]
    data = wds.DataPipeline(wds.SimpleShardList(shards(8)), wds.shuffle(8), *splits, *reading)
    return wds.WebLoader(data, batch_size=None, num_workers=0 if isinstance(job, PlainJob) else 2), {}


@idiom(ranks=2, endless=True, once=False)
def webdataset_resampled(job):
    import webdataset as wds

    data = wds.WebDataset(shards(4), resampled=True, shardshuffle=False, nodesplitter=wds.split_by_node)
    return data.shuffle(20).decode().to_tuple("cls"), {"batch_size": 12}


# torchdata


@idiom(ranks=3, reshuffles=True)
def stateful_loader_that_shuffles(job):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(ALL, 12, shuffle=True), {}


@idiom(ranks=2, keeps_state=True)
def stateful_loader_with_workers_on_a_hugging_face_stream(job):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(by_node(job, table_of(ALL).to_iterable_dataset(4)), 6, num_workers=2), {}


@idiom(ranks=2, reshuffles=True)
def stateful_distributed_sampler(job):
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler

    own = sampler.StatefulDistributedSampler(ALL, job.world_size, job.rank)
    return StatefulDataLoader(ALL, 12 // job.world_size, sampler=own), {}


@idiom(ranks=2, keeps_state=True)
def loader_of_nodes(job):
    from torchdata import nodes

    return nodes.Loader(nodes.Batcher(nodes.IterableWrapper(ALL), 6)), {}


def numbers_in(batch):
    batch = batch["number"] if isinstance(batch, dict) else batch
    if isinstance(batch, list | tuple):
        return [number for part in batch for number in numbers_in(part)]
    return np.asarray(batch).reshape(-1).tolist()


def reading(idiom):
    def train(job):
        data, options = idiom.function(job)
        each_step, evaluate = options.get("each_step", len), options.get("evaluate", not idiom.note)
        length = {"steps": 12} if idiom.options.get("endless") else {"epochs": 1 if "one_pass" in options else 3}
        options = {name: value for name, value in options.items() if name not in ("each_step", "evaluate", "one_pass")}
        job.track(seen=(seen := {"steps": []}))
        flat = idiom.options.get("flat") or length != {"epochs": 3}
        for _ in [0] if flat else job.epochs(3):
            for batch in job.batches(data, **options, **(length if flat else {})):
                each_step(numbers_in(batch))
                seen["steps"].append((job.epoch, job.gather(numbers_in(batch))))
            if job.epoch == 1:
                job.save()  # at the epoch's edge. The periodic one of step 4 comes before a stream is known to end.
        if not evaluate or "steps" in length or not idiom.options.get("once", True):
            return seen["steps"], None
        options.pop("drop_last", None)
        results = job.evaluate(lambda batch: {"all": ek.Collect(numbers_in(batch))}, data, **options)
        return seen["steps"], sorted(results["all"])

    return train


@pytest.mark.parametrize("idiom", IDIOMS, ids=name_of)
def test_idiom(idiom):
    cfg = {"run": {"devices": "cpu", "threads": 1, "checkpoint": {"every": 2, "keep": None}}}
    run = ek.launch(cfg, reading(idiom), nproc=idiom.ranks)
    steps, evaluated = run.wait()
    if idiom.note:
        if idiom.when == "resume":
            assert not run.notes
            train_again_from(run, 6)
        assert any(re.search(idiom.note, note) for note in run.notes), run.notes
        return
    assert not run.notes
    batches = [[number for part in parts for number in part] for _, parts in steps]
    epochs = [[number for batch in batches[start : start + 4] for number in batch] for start in (0, 4, 8)]
    assert len(steps) == 12 and (idiom.options.get("endless") or [epoch for epoch, _ in steps[::4]] == [0, 1, 2])
    if idiom.options.get("once", True):
        data, _ = idiom.function(PlainJob())
        items = (
            map(data.__getitem__, range(len(data)))
            if hasattr(data, "__len__") and not hasattr(data, "__iter__")
            else data
        )
        plain = sorted(numbers_in(list(itertools.islice(items, 4 if idiom.options.get("endless") else None))))
        assert plain == list(range(idiom.options.get("samples", 48)))
        assert all(sorted(epoch) == plain for epoch in epochs) and evaluated in (None, plain)
    assert not idiom.options.get("reshuffles") or epochs[0] != epochs[1] != epochs[2]
    assert len(batches[0]) == 12
    for step in (8, 6, 4) if idiom.options.get("keeps_state") else (8, 6):
        assert train_again_from(run, step)[0] == steps
        assert not run.notes


RELEASED_ORDERS = json.loads((REPO / "tests/data/format-1-orders.json").read_text())


@pytest.mark.parametrize("idiom", [idiom for idiom in IDIOMS if name_of(idiom) in RELEASED_ORDERS], ids=name_of)
def test_run_of_the_release_keeps_its_data_order(idiom, monkeypatch):
    """These are read otherwise by now. The file has a digest of the steps that `reading` gave under the release."""
    monkeypatch.setattr("expkit.store.run_folder.NUMERICS", 1)
    steps, _ = ek.launch({"run": {"devices": "cpu"}}, reading(idiom), nproc=idiom.ranks).wait()
    assert zlib.crc32(json.dumps(steps).encode()) == RELEASED_ORDERS[name_of(idiom)]
