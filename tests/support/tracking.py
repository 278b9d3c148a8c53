"""Reads back what the W&B client recorded offline."""

import json
import struct
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 1 << 15, 7


def _records(data):
    """The file is a LevelDB log: blocks of pieces, each with a checksum, a length and a kind."""
    at, whole = _HEADER, b""
    while at + _HEADER <= len(data):
        if (left := -at % _BLOCK) and left < _HEADER:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole += data[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(whole)
            whole = b""


def read_wandb_run(out_dir):
    (path,) = out_dir.glob("wandb/offline-run-*/*.wandb")
    run = SimpleNamespace(config={}, history=[], artifacts=[], exit_code=None, folder=path.parent)

    def values(items):
        return {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}

    for record in _records(path.read_bytes()):
        match record.WhichOneof("record_type"):
            case "run":
                run.id, run.name = record.run.run_id, record.run.display_name
                run.group = record.run.run_group
            case "config":
                run.config |= values(record.config.update)
            case "history":
                run.history.append(values(record.history.item))
            case "artifact":
                run.artifacts.append(record.artifact)
            case "exit":
                run.exit_code = record.exit.exit_code
    run.last = {key: value for row in run.history for key, value in row.items()}
    return run
