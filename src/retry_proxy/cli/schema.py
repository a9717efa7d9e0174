"""Print the JSON Schema of the file, with which editors complete and check its keys.

  retry-proxy schema > schema.json

Then start your file with this line:  # yaml-language-server: $schema=schema.json
"""

import argparse
from importlib.resources import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes none."""


def main(options: argparse.Namespace) -> int:
    print(files("retry_proxy.config").joinpath("schema.json").read_text("utf-8"), end="")
    return 0
