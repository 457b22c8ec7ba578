"""The Cosmos models say what is written in a prompt to no effect, as Wan and YuE2 do."""

import pytest


@pytest.mark.parametrize(("family", "unguided"), [("cosmos", 1), ("transfer", 0)])
def test_a_weighted_word_and_an_unread_negative_prompt(shoehorn, samples, family, unguided):
    def said(**fields):
        return [notice for notice in shoehorn.plan(samples[family] | fields).notices if "no effect" in notice]

    assert said(negative_prompt="blur") == []
    [weighted] = said(prompt="a (blue:1.4) car")
    [negative] = said(negative_prompt="blur", guidance=unguided)
    assert ("reads (blue:1.4) as plain text" in weighted, '"negative_prompt"' in negative) == (True, True)
