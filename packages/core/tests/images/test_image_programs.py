"""Images in a program."""

from seeing_models import CASES, file_of, noise, user

from octavo import LLM, SamplingParams, lang


def test_a_program_sees_its_images_as_a_chat_does(seeing, tmp_path):
    pictures = noise(40, 30), noise(20, 50, seed=1)
    (file := tmp_path / "second").write_bytes(file_of(pictures[1]))

    @lang.function
    def describe(s):
        s += lang.user("This ", "one", lang.image(file_of(pictures[0])), "and", lang.image(file))
        [chooser] = s.fork(1)
        chooser += lang.assistant("A ", lang.select("kind", ["cat", "dog"]))
        s += lang.assistant(lang.gen("text", max_tokens=12, seed=1))
        s.join([chooser])

    with LLM(seeing(next(iter(CASES)))[0], threads=1) as llm:
        state = describe.run(llm)
        chat = [user("This one", pictures[0], "and", pictures[1])]
        assert state["text"] == llm.chat(chat, SamplingParams(max_tokens=12, seed=1)).text != ""
        scored, likelihoods = SamplingParams(max_tokens=0, prompt_logprobs=0), {}
        for kind in ("cat", "dog"):
            turn = {"role": "assistant", "content": f"A {kind}"}
            done = llm.chat([*chat, turn], scored, chat_template_kwargs={"continue_final_message": True})
            likelihoods[kind] = sum(filter(None, done.prompt_logprobs))
        assert state["kind"] == [max(likelihoods, key=likelihoods.get)]
