"""Comments and literals are taken out of a capsule's sources, and found again in the user's files."""

from firstfault._diagnosis.capsule import literals
from firstfault._diagnosis.capsule.definitions import Source


def test_withheld_literals_come_back_from_an_edited_file():
    text = 'é = "hush é"  # hush\nb = (f"{é}hush"  # hush\n  "hush")\n'
    text += 'c = b"hush", 123456, 7\nd = """hush\n"""\ne = "hush"\n'
    stored = literals.withhold(text, Source("a.py", text).tree, lambda node: False)
    assert "hush" not in stored and "123456" not in stored and stored.count("\n") == text.count("\n")
    assert literals.restore(stored, "x = 'new'\n" + text) == text
    edited = literals.restore(stored, text.replace('e = "hush"', 'e = "other"'))
    assert edited.splitlines()[:-1] == text.splitlines()[:-1] and literals.MARK.search(edited.splitlines()[-1])
