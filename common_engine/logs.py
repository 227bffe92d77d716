"""Log lines that say which process wrote them."""

import logging


def configure_logging(process: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {process:<9} %(levelname)-7s %(message)s", datefmt="%H:%M:%S", force=True)
    logging.getLogger("baton").setLevel(level.upper())
