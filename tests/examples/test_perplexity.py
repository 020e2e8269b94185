import csv
import re
import textwrap
from math import exp

import pytest

from tests.optional import require_package

pytestmark = pytest.mark.slow

MODEL = "distilbert/distilgpt2"


@pytest.mark.parametrize("context", [None, 50])
def test_perplexity_matches_transformers(run_example, server, tmp_path, context):
    torch, transformers = require_package("torch"), require_package("transformers")
    text = textwrap.TextWrapper.__doc__[:900] + " Ça coûte 5 €."
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    options = ["--tokens", "tokens.csv", *(["--context", context] if context else [])]
    output = run_example("perplexity.py", "text.txt", "--check", *options, address=server.address)

    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    model, stride = transformers.AutoModelForCausalLM.from_pretrained(MODEL), (context or 1024) - 1
    with torch.no_grad():
        logits = torch.cat([model(window[None]).logits[0] for window in tokens[:-1].split(stride)])
    expected = exp(torch.nn.functional.cross_entropy(logits, tokens[1:]))
    assert f"{len(tokens) - 1} tokens predicted" in output
    perplexities = [float(value) for value in re.findall(r"perplexity by \w+: (\S+)", output)]
    assert perplexities == pytest.approx([expected] * 2, rel=5e-5)
    with (tmp_path / "tokens.csv").open(encoding="utf-8", newline="") as file:
        rows = [(float(row["log_probability"]), float(row["entropy"])) for row in csv.DictReader(file)]
    distribution = torch.distributions.Categorical(logits=logits.double())
    expected_rows = torch.stack([distribution.log_prob(tokens[1:]), distribution.entropy()], 1)
    torch.testing.assert_close(torch.tensor(rows).double(), expected_rows, rtol=0, atol=1e-3)


def test_empty_file_is_rejected(run_example, tmp_path):
    require_package("torch")
    require_package("transformers")
    (tmp_path / "empty.txt").touch()
    assert "empty.txt must contain at least 2 tokens, got 0" in run_example(
        "perplexity.py", "empty.txt", expected_exit_code=2
    )
