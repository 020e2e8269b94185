"""`lossd info`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from lossd_server.cli.connection import Connection, add_connection_options


@add_connection_options
def run_info(
    connection: Connection,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a server's version, devices, losses and limits."""
    with connection.create_client() as client:
        fields = asdict(client.info())
    if as_json:
        print(json.dumps(fields))
        return
    fields["limits"] = [f"{name} {value}" for name, value in fields["limits"].items()]
    for name, value in fields.items():
        print(f"{name + ':':9}{value if isinstance(value, str) else ', '.join(value)}")
