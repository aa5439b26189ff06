"""Revoke a site's key. A running server disconnects the site at once."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIRECTORY", help="as given to `fedcams init`"
    )
    parser.add_argument("site", metavar="SITE")


def main(args: argparse.Namespace) -> int:
    from fedcams.deploy.federation import revoke_site

    revoke_site(args.directory, args.site)
    print(
        f"Revoked site {args.site}. If the server runs from a copy of this kit, "
        "copy server/kit.json there."
    )
    return 0
