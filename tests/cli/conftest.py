import pytest
import tokenizers

from tests.models.tiny import SIZES, save_tiny


@pytest.fixture(scope="session")
def counting_model(tmp_path_factory):
    """A tiny checkpoint with a long context and no end token, whose words are the numbers from 0 to 96."""
    folder = tmp_path_factory.mktemp("counting")
    save_tiny(folder, num_hidden_layers=1, max_position_embeddings=2**30, eos_token_id=None)
    words = {str(token): token for token in range(SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)
