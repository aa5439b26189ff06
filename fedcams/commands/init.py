"""Create a federation's keys: a kit for the server, and one for each site.

Writes DIRECTORY/server, DIRECTORY/SITE for each site, and DIRECTORY/authority.
Only `renew`, `add` and `certify` use the last, so keep it off the server and the sites.
"""

import argparse
import shlex
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    parser.add_argument(
        "--server",
        required=True,
        metavar="HOST[:PORT]",
        help="the address that sites connect to (default port: 9092)",
    )
    parser.add_argument("--sites", required=True, metavar="a,b,c", help="the sites' names")
    parser.add_argument(
        "--alias", action="append", default=[], metavar="HOST", help="another name of the server"
    )


def main(args: argparse.Namespace) -> int:
    from fedcams.deploy.federation import create_kits
    from fedcams.deploy.kits import Address

    sites = [site.strip() for site in args.sites.split(",") if site.strip()]
    aliases = [Address.parse(alias).host for alias in args.alias]
    create_kits(args.directory, Address.parse(args.server), sites, aliases)
    server_kit, site_kit = (
        shlex.quote(str(args.directory / name)) for name in ("server", sites[0])
    )
    print(
        f"Wrote kits for the server and for {', '.join(sites)} in {args.directory}. "
        "Each holds a private key: copy it only to its own machine.\n"
        f"  On the server:  fedcams server {server_kit} rounds=20\n"
        f"  On each site:   fedcams node {site_kit}"
    )
    return 0
