"""The exceptions."""


class Error(RuntimeError):
    """Any failure in kbit."""


class ArgumentError(Error, ValueError):
    """The call was refused, and has written nothing."""


class UnsupportedError(Error):
    """The call is valid, but the device cannot do it now."""


class DeviceError(Error):
    """There is no such device, its plugin did not load, or its driver failed."""


class OutOfMemoryError(Error, MemoryError):
    """kbit could not allocate."""


_BY_STATUS: dict[str, type[Error]] = {
    "argument": ArgumentError,
    "unsupported": UnsupportedError,
    "no-device": DeviceError,
    "plugin": DeviceError,
    "device": DeviceError,
    "memory": OutOfMemoryError,
}


def error_type(status: str) -> type[Error]:
    return _BY_STATUS.get(status, Error)
