"""Runs a model over a long table in memory."""

import warnings
from typing import Any

import pyarrow as pa

from serving.errors import RecordError
from serving.runtime import shards
from serving.runtime.engine import Engine
from serving.runtime.tasks import Task
from serving.tables import long_table
from serving.tables.accounts import Accounts, describe_fault
from serving.tables.options import ReadOptions, options_as_arguments
from serving.tables.results import FlatResults
from serving.tables.source import Needs
from serving.tables.table import from_memory, like


def predict_table(engine: Engine, task: Task, given: Any, options: ReadOptions, skip_bad: bool) -> Any:
    """See `Predictor.predict_table`."""
    needs, parts, faults = Needs.of(engine, task, has_times=True), [], []
    with options_as_arguments():
        source = long_table.read(from_memory(given), needs, options, None)
        accounts, flatten = Accounts(source, needs.outputs), FlatResults(source, needs.outputs, needs.horizon)
        for shard in shards.cut(engine, task, accounts.read(), shards.SHARD_RECORDS, strict=not skip_bad):
            if shard.fed:
                task.run(engine, shard.fed)
            if bad := [record for record in shard.records if record.fault]:
                if not skip_bad:
                    raise RecordError(
                        f"{describe_fault(bad[0])} (To leave out such records, pass skip_bad=True.)"
                    )
                faults.append(describe_fault(bad[0]))
                accounts.rejects(bad)
            parts.append(flatten(accounts.results(shard.records), accounts.times(shard.records)))
        accounts.check("The table")
    if faults:
        warnings.warn(
            f"{accounts.rejected:,} bad records were left out. The first: {faults[0]}", stacklevel=3
        )
    return like(given, pa.concat_tables(parts))
