from collections.abc import Callable
from typing import Any

version: str

def run(
    op: str,
    device: int,
    stream: int,
    threads: int,
    flags: int,
    allocate: Callable[[int], tuple[object, int]] | None,
    /,
    **fields: float | bytes | None,
) -> bool:
    """Runs an op on the members of its struct, and tells whether it took workspace.

    `allocate` gives that as (owner, address). Without it, the op is not asked how much it wants.
    """

def query(
    op: str, device: int, threads: int, /, **fields: float | bytes | None
) -> tuple[str, int, bool]:
    """The kernel that `run` would take, its bytes of workspace, and whether it is the plugin's."""

def pack_weight4(**fields: float | None) -> bytes:
    """A kbit_weight4, to pass as `weight`."""

def pack_matmul4(**fields: float | bytes | None) -> bytes:
    """A kbit_matmul4_args, for matmul4_multi. It points into any bytes among the fields."""

def address_of(packed: bytes, /) -> int: ...
def open_device(spec: str | None, /) -> tuple[str, str, int, str, str, int, int]:
    """The members of kbit.Device."""

def adopt_device(backend: str, context: int, device: int, /) -> str:
    """The id of the device that now works in that native context."""

def adopt_list(device: int, command_list: int, blocking: bool, /) -> int:
    """A stream on a native command list."""

def codebook_values(id: int, /) -> bytes: ...
def codebook_standard(device: int, id: int, /) -> int: ...
def codebook_create(device: int, values: bytes, /) -> int: ...
def codebook_destroy(codebook: int, /) -> None: ...
def allocate(device: int, size: int, paged: bool, /) -> int: ...
def synchronize(device: int, stream: int, /) -> None: ...
def release(device: int, stream: int, address: int, /) -> None: ...
def fill(device: int, stream: int, address: int, size: int, value: int, /) -> None: ...
def prefetch(device: int, stream: int, address: int, size: int, to_host: bool, /) -> None: ...
def download(device: int, stream: int, address: int, size: int, /) -> bytes: ...
def read_capsule(
    capsule: object, /
) -> tuple[int, tuple[int, int], tuple[int, ...], tuple[int, ...] | None, bool]:
    """Address, (type code, bits), shape, strides in values, and whether it can be written."""

def make_capsule(
    owner: object,
    address: int,
    device: tuple[int, int],
    dtype: tuple[int, int],
    shape: tuple[int, ...],
    versioned: bool,
    /,
) -> Any: ...
def placement_by(exchange_api: object, /) -> Callable[[list[Any]], object] | None:
    """kbit.torch._shortcuts.placement. None unless it is given DLPack's C exchange API."""
