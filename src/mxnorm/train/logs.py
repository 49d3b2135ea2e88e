"""Writing a run's metrics as JSON Lines and for TensorBoard."""

import json
from importlib.util import find_spec
from pathlib import Path

from . import run_files
from .run_directory import LogRecord, read_log


class LogWriter:
    def __init__(self, run: Path, resumed_step: int) -> None:
        """Drop the records after `resumed_step`, as those steps run again."""
        lines = [json.dumps(record) + "\n" for record in read_log(run) if record["step"] <= resumed_step]
        with run_files.stage_files(run) as staging:
            (staging / run_files.LOG).write_text("".join(lines), encoding="utf-8")
            run_files.publish_files(run, staging, run, commit_file=run_files.LOG)
        self._file = (run / run_files.LOG).open("a", encoding="utf-8", buffering=1)
        self._summary_writer = None
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            directory = run / run_files.TENSORBOARD
            existing = set(directory.glob("*"))
            self._summary_writer = SummaryWriter(str(directory), purge_step=resumed_step + 1)
            run_files.record_files(run, set(directory.glob("*")) - existing)

    def write(self, record: LogRecord) -> None:
        self._file.write(json.dumps(record) + "\n")
        if self._summary_writer:
            for name, value in record.items():
                if isinstance(value, float):
                    self._summary_writer.add_scalar(name, value, record["step"])

    def flush(self) -> None:
        if self._summary_writer:
            self._summary_writer.flush()

    def close(self) -> None:
        self._file.close()
        if self._summary_writer:
            self._summary_writer.close()
