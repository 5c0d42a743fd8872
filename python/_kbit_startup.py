"""Run by kbit.pth in every process, so it imports nothing until bitsandbytes is imported.

bitsandbytes logs that its library did not load before it runs any entry point. This gets in first.
"""

import sys

LOADER = "bitsandbytes.cextension"


def is_worth_showing(record: object) -> bool:
    if "library load error" not in str(getattr(record, "msg", "")):
        return True
    try:
        from kbit.bnb import replaces_native_library

        return not replaces_native_library()
    except Exception:
        return True


class Watcher:
    """A finder that finds nothing, and so hears of each import."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == LOADER:
            import logging

            logging.getLogger(LOADER).addFilter(is_worth_showing)


sys.meta_path.insert(0, Watcher)
