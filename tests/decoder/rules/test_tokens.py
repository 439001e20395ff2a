from random import Random

from tests.decoder.rules.play import Play


def test_the_bans_are_the_last_tokens_of_the_words_whose_start_ends_the_output(words):
    random = Random(0)
    bad = ["".join(random.choices(["x", "7", "."], k=random.randint(2, 6))) for _ in range(12)] + ["3"]
    spelled = [words.tokens_of(text) for word in bad for text in (word, f" {word}")]
    play, seen = Play(words, raw=True, bad_words=bad, ignore_eos=True), set()
    for _ in range(80):
        tokens = play.turn.tokens
        expected = {last for *run, last in spelled if not run or tokens[-len(run) :] == run}
        assert play.turn.mask().banned == expected
        seen.add(frozenset(expected))
        play.take(random.choice([token for word in spelled for token in word if token not in expected]))
    assert len(seen) > 2
