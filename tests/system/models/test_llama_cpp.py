import pytest

from tests.system.models.offline import run_offline
from tests.system.models.small_model import write_gguf


@pytest.fixture
def model(tmp_path):
    write_gguf(path := tmp_path / "model.gguf")
    yield path
    path.unlink()  # pytest would keep its 270 MB


@pytest.mark.timeout(300)  # the first run downloads the model
@pytest.mark.long
def test_a_real_model_is_metered_as_its_server_counts_and_is_replayed(program, request):
    seen = run_offline("real_model", program("llama-server"), request.getfixturevalue("model"))

    first, second = seen["attempts"]
    paid, replayed = seen["calls"][:6], seen["calls"][6:]
    assert ["Paris" in each for each in first] == [True] * 6
    assert second == first
    assert [each["replayed"] for each in replayed] == [True] * 6
    ours = [[it["input_tokens"] - it["cached_tokens"], it["output_tokens"]] for it in paid]
    assert ours == seen["own_counts"]
    # The server's log leaves out what it had cached. The first request found nothing there.
    assert {each["input_tokens"] for each in paid} == {seen["own_counts"][0][0]}
    assert not any(each["estimated"] for each in paid)
