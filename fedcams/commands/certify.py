"""Sign the sites' keys with the authority's, so that they can use secure aggregation.

Kits of release 0.1.0 need this once, and so does a site that was added without the authority.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIRECTORY", help="as given to `fedcams init`"
    )


def main(args: argparse.Namespace) -> int:
    from fedcams.deploy.federation import certify_sites

    members = certify_sites(args.directory)
    for member in members:
        print(f"Certified site {member.name}: {member.key}")
    print(
        "If the server has a copy of its kit, replace kit.json there. The sites need no new files."
        if members
        else "Every site is certified already."
    )
    return 0
