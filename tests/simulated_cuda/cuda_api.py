"""`torch.cuda`, for the device of `device.cpp`."""

import contextlib
import ctypes
import os
import types
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

TOTAL_BYTES = 16_000_000_000
DEVICE = None  # the library
SYNC_MODES = {"default": 0, "warn": 1, "error": 2}
state = types.SimpleNamespace(sync_mode=0, initialized_by=None)


def call(name, *arguments):
    function = getattr(DEVICE, name)
    function.restype = ctypes.c_long
    return function(*map(ctypes.c_long, arguments))


def index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return call("get_device") if index is None else index


def visible_gpus():
    """(UUID, name) by CUDA's index. As with CUDA, a faster card comes first: here, one whose name sorts later."""
    gpus = [tuple(line.split()[:2]) for line in Path(os.environ["SIMULATED_GPUS"]).read_text().splitlines()]
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        gpus.sort(key=lambda gpu: gpu[1], reverse=True)
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    names = listed.split(",")[: torch.cuda.device_count()]
    return [gpus[int(name)] if name.isdecimal() else next(g for g in gpus if g[0].startswith(name)) for name in names]


def lazy_init():
    if state.initialized_by not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    state.initialized_by = os.getpid()


def set_device(device):
    if index_of(device) >= torch.cuda.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    lazy_init()
    call("set_device", index_of(device))


def exchange_device(index):
    before = call("get_device")
    if index >= 0:
        call("set_device", index)
    return before


def get_device_properties(device=None):
    lazy_init()
    uuid, name = visible_gpus()[index_of(device)]
    return types.SimpleNamespace(uuid=uuid.removeprefix("GPU-"), name=name, total_memory=TOTAL_BYTES, major=9, minor=0)


def set_sync_debug_mode(mode):
    state.sync_mode = SYNC_MODES.get(mode, mode)
    call("set_sync_debug_mode", state.sync_mode)


def synchronize(device=None):
    call("deliver_transfers", call("count_transfers"))


class Event(torch.Event):
    """The device lags behind the host: an event is reached when it is waited for, or asked about for a third time."""

    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, "cuda")

    def __init__(self, *args, **kwargs):
        self.transfers = 0
        self.questions = 0

    def record(self, stream=None):
        self.transfers = call("count_transfers")
        self.questions = 0

    def query(self):
        self.questions += 1
        if self.questions >= 3:
            call("deliver_transfers", call("count_transfers"))
        return call("count_delivered") >= self.transfers

    def synchronize(self):
        call("deliver_transfers", self.transfers)

    def wait(self, stream=None):
        """There is only one stream."""


class Stream:
    def __init__(self, *args, **kwargs):
        """All streams are the same one."""

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def wait_event(self, event):
        """Its work is in order already."""

    wait_stream = wait_event

    def synchronize(self):
        synchronize()
        if state.sync_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def replace_cuda_module():
    generators = tuple(torch.Generator() for _ in range(4))
    for index, generator in enumerate(generators):
        call("set_generator", index, generator._cdata)
    vars(torch.cuda).update(
        # Devices. They are counted by torch's own code, which asks NVML.
        device_count=torch.cuda._device_count_nvml,
        is_available=lambda: torch.cuda.device_count() > 0,
        _lazy_init=lazy_init,
        init=lazy_init,
        is_initialized=lambda: state.initialized_by == os.getpid(),
        set_device=set_device,
        current_device=lambda: call("get_device"),
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),  # dynamo wants two different functions
        get_device_properties=get_device_properties,
        is_bf16_supported=lambda *args, **kwargs: True,
        # Memory
        memory_allocated=lambda device=None: call("allocated_bytes"),
        max_memory_allocated=lambda device=None: call("peak_bytes"),
        reset_peak_memory_stats=lambda device=None: call("reset_peak"),
        mem_get_info=lambda device=None: (TOTAL_BYTES - call("allocated_bytes"), TOTAL_BYTES),
        set_per_process_memory_fraction=lambda share, device=None: call("limit_memory", int(share * TOTAL_BYTES)),
        host_memory_stats=lambda: {"allocated_bytes.current": call("pinned_bytes")},
        empty_cache=lambda: None,
        # Waiting
        Event=Event,
        Stream=Stream,
        current_stream=lambda device=None: Stream(),
        stream=lambda stream: contextlib.nullcontext(),
        synchronize=synchronize,
        set_sync_debug_mode=set_sync_debug_mode,
        is_current_stream_capturing=lambda: False,
        # Randomness
        default_generators=generators,
        get_rng_state=lambda device=None: generators[index_of(device)].get_state(),
        set_rng_state=lambda saved, device=None: generators[index_of(device)].set_state(saved),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
    )
    torch.backends.cuda.is_built = lambda: True
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # it is so anyway, but with a warning
    torch._C._cuda_hasPrimaryContext = lambda index: bool(call("device_bits") >> index & 1)
    torch._C._accelerator_getDeviceIndex = torch.cuda.current_device
    torch._C._accelerator_setDeviceIndex = set_device


def replace_storage_methods():
    """FSDP frees its gathered weights by the first, and `deepcopy` uses the second."""
    resize, clone = torch.UntypedStorage.resize_, torch.UntypedStorage.clone

    def resize_anywhere(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        call("resize_device_storage", storage._cdata, size)
        return storage

    def clone_anywhere(storage):
        if storage.device.type != "cuda":
            return clone(storage)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_ = resize_anywhere
    torch.UntypedStorage.clone = clone_anywhere


def replace_nccl():
    """gloo carries the data. Like NCCL, this refuses two ranks on one GPU."""
    init = dist.init_process_group

    def init_process_group(backend=None, **options):
        with_nccl = "nccl" in (backend or "nccl")
        init("gloo", **options)
        if with_nccl:
            uuids = [None] * dist.get_world_size()
            dist.all_gather_object(uuids, get_device_properties().uuid)
            if len(set(uuids)) < len(uuids):
                raise dist.DistBackendError("NCCL error: Duplicate GPU detected")

    dist.init_process_group = init_process_group


def install(library):
    global DEVICE
    DEVICE = library
    replace_cuda_module()
    replace_storage_methods()
    replace_nccl()
