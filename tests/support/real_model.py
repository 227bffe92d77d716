"""`make test` runs this to fetch the default model, so that the tests need no network."""

from common_engine.checkpoint import Checkpoint
from common_engine.config import ModelSettings


def fetch():
    return Checkpoint.open(ModelSettings()).with_weights().folder


if __name__ == "__main__":
    fetch()
