"""One node of a vLLM engine. vLLM's own Python runs this file, which puts its folder on the import path."""

import argparse
import sys
from functools import partial


def parse(arguments: list[str]) -> argparse.Namespace:
    """Parse vLLM's arguments. Its own parser would take a misspelt flag for the one that it abbreviates."""
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser(prog="vllm", usage=argparse.SUPPRESS, allow_abbrev=False))
    parsed = parser.parse_args(arguments)
    validate_parsed_serve_args(parsed)
    return parsed


def limit_shutdown() -> None:
    """Make a server whose core has died give up its open requests.

    It shuts down once they are answered. A call to pause, sleep or update never is, and both sides would wait.
    """
    import uvicorn

    uvicorn.Config = partial(uvicorn.Config, timeout_graceful_shutdown=1)  # type: ignore[assignment, misc]


def main(arguments: list[str]) -> None:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args

    cli_env_setup()
    parsed = parse(arguments)
    configure_logging_from_args(parsed)
    limit_shutdown()
    ServeSubcommand.cmd(parsed)


if __name__ == "__main__":
    main(sys.argv[1:])
