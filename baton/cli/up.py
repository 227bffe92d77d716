"""`baton up`."""

from baton.cli.model_specs import read_model_specs
from baton.config import UpSettings
from baton.launcher.up import run_cluster


def up(settings: UpSettings) -> None:
    run_cluster(settings, read_model_specs(settings) if settings.models else [])
