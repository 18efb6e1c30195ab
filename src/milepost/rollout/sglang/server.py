"""The program that runs one node of an SGLang engine: `python -m` this module, with SGLang's arguments."""

import argparse
import logging
import os
import sys
from typing import Any

from milepost.cluster.host import die_with_parent
from milepost.rollout.processes import KEY as KEY
from milepost.rollout.sglang import routes

CPU_MODEL_TYPE = "MILEPOST_ENGINE_CPU_MODEL_TYPE"
NUMBER_ROUTERS = "MILEPOST_ENGINE_NUMBER_ROUTERS"


def parse(arguments: list[str]) -> Any:
    """Parse SGLang's arguments. Its own parser would take a misspelt flag for the one that it abbreviates."""
    from sglang.srt.server_args import ServerArgs

    os.environ["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"  # Ours is longer by what SGLang keeps back.
    parser = argparse.ArgumentParser("sglang", usage=argparse.SUPPRESS, allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    return ServerArgs.from_cli_args(parser.parse_args(arguments))


def main() -> None:
    die_with_parent()
    if model_type := os.environ.get(CPU_MODEL_TYPE):
        from milepost.rollout.sglang import cpu

        cpu.install(model_type)
    if NUMBER_ROUTERS in os.environ:
        routes.install()
    from sglang.launch_server import run_server
    from sglang.srt.utils import kill_process_tree

    server_args = parse([*sys.argv[1:], f"--api-key={os.environ[KEY]}"])
    logging.basicConfig(level=server_args.log_level.upper())
    logging.getLogger("sglang.srt.entrypoints.http_server").addFilter(_without_early_traceback)
    try:
        run_server(server_args)
    finally:  # Otherwise a server that failed would wait for its schedulers, and seem to be starting.
        kill_process_tree(os.getpid(), include_parent=False)


def keep_megatron_out() -> None:
    """Hide Megatron, which a debugging aid of SGLang's would import into every rank, with Transformer Engine."""
    sys.modules["megatron"] = None  # type: ignore[assignment]


def _without_early_traceback(record: logging.LogRecord) -> bool:
    """Drop the traceback of SGLang calling itself before it listens, which would bury a real cause."""
    if record.msg == "post-warmup freeze_gc failed":
        record.exc_info = None
    return True


def _keep_out_of_logs(key: str) -> None:
    """Hide the key. At the level `info`, SGLang logs all its arguments."""
    make = logging.getLogRecordFactory()

    def make_without_key(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make(*arguments, **options)
        if key in (message := record.getMessage()):
            record.msg, record.args = message.replace(key, "(hidden)"), ()
        return record

    logging.setLogRecordFactory(make_without_key)


if __name__ in ("__main__", "__mp_main__"):
    _keep_out_of_logs(os.environ[KEY])
    keep_megatron_out()
if __name__ == "__mp_main__" and NUMBER_ROUTERS in os.environ:  # A scheduler that was spawned.
    routes.install()
if __name__ == "__main__":
    main()
