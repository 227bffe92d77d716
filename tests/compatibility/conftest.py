import pytest

from common_engine.kernels.cpu.variants import native_variants
from tests.compatibility import cases


@pytest.fixture(scope="session")
def recording():
    if cases.KERNELS not in native_variants():
        pytest.skip(f"The recording was made with the {cases.KERNELS} kernels, which this CPU cannot run.")
    return cases.load_recording()


@pytest.fixture
def save_model(recording, tmp_path):
    """Saves a case's model, and checks that its weights are the ones that were recorded."""

    def save_model(name):
        saved = cases.save(cases.CASES[name], tmp_path)
        assert saved.weights_digest == recording[name]["weights_digest"], (
            f"The weights of {name} have changed, so its outputs cannot be compared. The cause is in the test's model "
            "or a library that saves it, not in the engine. Record again: python -m tests.compatibility.record"
        )
        return saved

    return save_model
