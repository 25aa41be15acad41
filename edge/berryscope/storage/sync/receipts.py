"""Receipts: files that the collector writes to a removable drive, to acknowledge a device's batches and images."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

from berryscope.errors import BerryscopeError
from berryscope.storage.log.device import get_device_name
from berryscope.storage.log.store import Store
from berryscope.storage.sync.target import SyncTarget

RECEIPT_DIRECTORY = "receipts"
_MAX_BYTES = 128 << 20


class Receipt(BaseModel):
    format_version: Literal[1] = 1
    merged: list[str] = []
    damaged: list[str] = []


def _get_file_name(store: Store) -> str:
    return f"{get_device_name()}.{store.get_state('log_id')}.json"


def write_receipt(target: SyncTarget, store: Store, device: str, receipt: Receipt) -> None:
    target.write_verified(f"{RECEIPT_DIRECTORY}/{device}/{_get_file_name(store)}", receipt.model_dump_json().encode())


def read_receipts(target: SyncTarget, store: Store, device: str) -> Iterator[Receipt]:
    """Yield the receipts for `device`, skipping unreadable ones and the log's own, which proves no replica."""
    directory = f"{RECEIPT_DIRECTORY}/{device}"
    for name, _ in target.list_entries(directory):
        if name != _get_file_name(store) and not name.startswith("."):
            with suppress(ValidationError, BerryscopeError):
                yield Receipt.model_validate_json(target.read_file(f"{directory}/{name}", _MAX_BYTES))
