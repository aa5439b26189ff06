"""Register another site in a federation. A running server accepts it at once."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIRECTORY", help="as given to `fedcams init`"
    )
    parser.add_argument("site", metavar="SITE")
    parser.add_argument(
        "--key",
        type=Path,
        metavar="FILE",
        help='a public key that the site generated: ssh-keygen -t ecdsa -N "" -f site.key',
    )


def main(args: argparse.Namespace) -> int:
    from fedcams.deploy.federation import add_site
    from strategies.round.secure.keys import SITE_CERTIFICATE_FILE

    kit = add_site(args.directory, args.site, args.key)
    advice = (
        "The site puts its own site.key in it" if args.key else "It holds the site's private key"
    )
    print(f"Added site {args.site}, and wrote its kit {kit}. {advice}.")
    if not (kit / SITE_CERTIFICATE_FILE).exists():
        print(
            "It can't join a run with secure aggregation until `fedcams certify` has run with the "
            "directory `authority` beside the server's kit."
        )
    return 0
