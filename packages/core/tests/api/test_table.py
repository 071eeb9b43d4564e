import numpy as np
import pytest

from octavo import LLM, BatchGenerator, OctavoError, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMS = SamplingParams(max_tokens=4, temperature=0)


def test_each_row_gets_its_own_answer_or_error():
    chat = [{"role": "user", "content": "Hi"}]
    cells = np.array(["Once upon", "", np.array([504, 3575]), np.array(chat), None, [10**6]], object)
    generate = BatchGenerator(MODEL, PARAMS, column="ask")
    table = generate({"id": np.arange(6), "ask": cells})
    with LLM(MODEL) as llm:
        text, ids = (done.text for done in llm.generate(["Once upon", [504, 3575]], PARAMS))
        assert table["answer"] == [text, "", ids, llm.chat(chat, PARAMS).text, "", ""]
    assert table["finish_reason"] == ["length", "error", "length", "length", "error", "error"]
    assert [bool(error) for error in table["error"]] == [False, True, False, False, True, True]
    assert list(table) == ["id", "ask", "answer", "finish_reason", "error"]
    for bad, said in (({"prompt": []}, "no column 'ask'"), ({"ask": [], "error": []}, "would be lost")):
        with pytest.raises(OctavoError, match=said):
            generate(bad)
