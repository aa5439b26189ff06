"""Replace the server's certificate and key. The sites' kits stay valid."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIRECTORY", help="as given to `fedcams init`"
    )
    parser.add_argument(
        "--alias", action="append", default=[], metavar="HOST", help="another name of the server"
    )


def main(args: argparse.Namespace) -> int:
    from fedcams.deploy.certificates import get_expiry
    from fedcams.deploy.federation import renew_certificate
    from fedcams.deploy.kits import Address

    kit = renew_certificate(args.directory, [Address.parse(alias).host for alias in args.alias])
    expiry = kit.read_file("server.crt", get_expiry)
    print(
        f"{kit.directory / 'server.crt'} is valid until {expiry:%F}. "
        "A server that runs with this kit uses it within a second. If the server has a copy of the "
        "kit, replace server.key and server.crt there."
    )
    return 0
