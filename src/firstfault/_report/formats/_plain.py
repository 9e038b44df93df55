"""Words a fault for someone who does not program. The words depend on code and kind alone, so they are safe to send."""

from typing import NamedTuple


class Plain(NamedTuple):
    """Says what happened, what that means, and what to do."""

    headline: str
    meaning: str
    action: str


_TO_AUTHOR = "Ask the program's author to apply the fix below."
_SPREADS = "Such a value spreads to every calculation that uses it, and ruins the model."
_AGAIN = "Until then, it is likely to fail in the same way again."

_KINDS = {
    "nan": Plain(
        "A calculation gave a result that is not a number",
        f"A calculation had no answer, so the computer wrote NaN, for not a number, in its place. {_SPREADS}",
        f"{_TO_AUTHOR} {_AGAIN}",
    ),
    "inf": Plain(
        "A calculation gave an infinite result",
        f"A result was infinite, or too large to hold, so the computer wrote Inf in its place. {_SPREADS}",
        f"{_TO_AUTHOR} {_AGAIN}",
    ),
    "divergence": Plain(
        "Training became unstable and ran away",
        "Each step should make the model's error smaller. Here the steps overshot, and the numbers kept growing.",
        f"{_TO_AUTHOR} Do not rely on a model that was saved after this began.",
    ),
    "silent": Plain(
        "Training was damaged, with no sign of it",
        "The program showed no error and its progress looked normal, but the model had stopped learning properly.",
        f"{_TO_AUTHOR} Do not rely on a model that was saved after this point.",
    ),
    "crash": Plain(
        "Part of the program crashed",
        "One of the program's processes ended abruptly, in the middle of its work.",
        "Ask the program's author to look at the place named below.",
    ),
    "hang": Plain(
        "The program got stuck",
        "It was still running, but had made no progress for longer than the time allowed.",
        "Check that the disks and servers that it reads from respond. If they do, ask the program's author to look at "
        "the place named below.",
    ),
    "exception": Plain(
        "One sample of the data stopped the program",
        "The program met a sample that it could not process, and ended with an error. Other samples pass.",
        "Repair or remove that sample, or ask the program's author to make the program accept it.",
    ),
    "dropped": Plain(
        "A participant's work never arrived",
        "Several participants train the model together, and the server went on without the work of at least one.",
        "Ask whoever runs that participant to check it, and then run again.",
    ),
}
_UNKNOWN = Plain("Something went wrong in training", "firstfault found a fault in this run.", _TO_AUTHOR)

_BAD_DATA = Plain(
    "The data holds a missing or infinite value",
    f"The value was already bad when it reached the model. Often it is an empty cell in a table. {_SPREADS}",
    "Repair or remove the bad samples, and then run again.",
)
_BAD_MODEL = Plain(
    "The model holds a damaged value",
    "One of the numbers that the model stores is invalid, and it would be in every copy saved from then on.",
    f"Go back to a model that was saved before this point. {_TO_AUTHOR}",
)
_INSTALLATION = Plain(
    "The software or the computer is at fault",
    "The trouble lies in the installed software or in the hardware, and not in the model or the data.",
    "Run `firstfault doctor`, and give its answer to whoever looks after this computer.",
)
_SEE_PARTICIPANT = "Ask whoever runs that participant to run it under firstfault, which gives the cause there."

# A text replaces only the headline of the fault's kind. A family is the first four characters of its codes.
_CODES: dict[str, Plain | str] = {
    "FF0002": Plain(
        "A bad value appeared, and its origin was not found",
        f"A result was infinite or not a number, but repeating the step did not bring it back. {_SPREADS}",
        "Run the command given below, which watches that step closely as it happens.",
    ),
    "FF0101": "The program took the logarithm of zero",
    "FF0102": "The program took the logarithm of a negative number",
    "FF0103": "The program took the square root of a negative number",
    "FF0107": "The program divided zero by zero",
    "FF0108": "The program divided by zero",
    "FF0109": "The program met equations that have no single solution",
    "FF0110": _BAD_MODEL,
    "FF0201": "A number grew too large for the computer to hold",
    "FF0202": "A number grew too large for the compact format in use",
    "FF0203": "The model was left with nothing to look at in one example",
    "FF0204": "A number grew too large for the computer to hold",
    "FF0209": "The program took the average of nothing",
    "FF0210": "The program measured the spread of a single value",
    "FF0211": "A batch of examples had no answers to learn from",
    "FF0212": "An example is too short for its transcript",
    "FF03": "The correction to the model could not be worked out",
    "FF04": "Applying a correction damaged the model",
    "FF0402": "The size of the training steps is invalid",
    "FF0501": _BAD_DATA,
    "FF0506": Plain(
        "A column of the data is missing or infinite in every row",
        f"No single sample is the cause. Often a column that never varies was divided by its spread. {_SPREADS}",
        "Repair that column or leave it out, and then run again.",
    ),
    "FF0503": _BAD_MODEL,
    "FF0601": "The safeguard against large corrections failed",
    "FF0602": "Part of the model stopped learning",
    "FF0603": _BAD_MODEL,
    "FF0604": _BAD_MODEL,
    "FF0605": "Every training step was being thrown away",
    "FF08": _BAD_DATA,
    "FF0902": Plain(
        "Part of the program was killed from outside",
        "The system ended one of its processes without warning. Most often the computer has run out of memory.",
        "Close other programs or use a computer with more memory, or ask the program's author to make it use less.",
    ),
    "FF0903": "Part of the program quit while it was loading data",
    "FF1101": Plain(
        "A participant sent a damaged result",
        "Several participants train the model together. One sent invalid numbers, enough to ruin the shared model.",
        _SEE_PARTICIPANT,
    ),
    "FF1102": Plain(
        "A participant sent a result that does not fit the model",
        "Several participants train the model together. One sent parts that differ from those of the shared model.",
        "Check that every participant runs the same version of the program.",
    ),
    "FF1103": Plain(
        "A participant gave an impossible count of its examples",
        "The server weighs each participant's work by how much data it has. One gave a figure that cannot be right.",
        "Ask whoever runs that participant to check that its data was found and loaded.",
    ),
    "FF1104": Plain(
        "The server damaged the model while combining the results",
        "Every participant's work was valid, but the way in which the server combined them gave an invalid model.",
        f"The participants need do nothing. {_TO_AUTHOR}",
    ),
    "FF1105": Plain(
        "A round of training gave nothing to use",
        "Several participants train the model together. In this round the server had no work that it could combine.",
        "Check that the participants are running, and that each can find its data.",
    ),
    "FF1106": Plain(
        "A participant ran out of time",
        "The server waits a limited time for each participant's work. It stopped waiting before one had answered, so "
        "that work is missing from the model.",
        "Ask the program's author to let the server wait longer, or to give each participant less to do in a round.",
    ),
    "FF1107": Plain(
        "A participant stopped with an error",
        "Several participants train the model together. One met an error, so its work is missing from the model.",
        "Ask the program's author to look at that participant's error.",
    ),
    "FF1108": Plain(
        "A participant's program died",
        "Several participants train the model together. One ended abruptly, so its work is missing from the model.",
        "Ask whoever runs that participant to check that it has enough memory, and then run again.",
    ),
    "FF1109": Plain(
        "Training ended without a trained model",
        "The program ran to its end, but the model is empty, or just as it was at the start.",
        f"Do not use this model. {_TO_AUTHOR}",
    ),
    "FF12": _INSTALLATION,
    "FF1302": "One sample of the data could not be loaded",
    "FF1303": "One sample of the data does not have the form of the others",
    "FF1304": Plain(
        "A batch of an unusual size stopped the program",
        "The program works on a batch of samples at a time, and cannot process one of this size. Usually it is the "
        "last batch, which holds what is left over. The samples themselves are sound.",
        f"{_TO_AUTHOR} {_AGAIN}",
    ),
    "FF1305": Plain(
        "One batch of the data stopped the program",
        "The program could not process one batch of samples, and ended with an error. Other batches pass, and no "
        "single sample was shown to be the cause.",
        f"{_TO_AUTHOR} {_AGAIN}",
    ),
}

# For a run with no fault. None is the verdict of one that is still going.
VERDICTS = {
    "healthy": Plain(
        "No fault was found",
        "The program ran to its end, and nothing went wrong in the training that was watched.",
        "Nothing. This does not tell whether the model is a good one, only that its training did not break.",
    ),
    "suspect": Plain(
        "No fault stopped the run, but something in it looks wrong",
        "The program ran to its end. Along the way its training met bad values, or looked unusual.",
        "Show this to the program's author before you rely on the model.",
    ),
    "error": Plain(
        "The program failed, and no fault in training was found",
        "It did not finish, for a reason that firstfault did not see.",
        "Give the last lines that the program printed to its author.",
    ),
    "unwatched": Plain(
        "No training was seen",
        "The program ran to its end, but firstfault saw no training in it, so it cannot say whether all is well.",
        "Check that this is the command that trains the model, and that it uses a framework that firstfault watches.",
    ),
    None: Plain(
        "The program is still running",
        "No fault has been found so far.",
        "Nothing yet. Make this report again later.",
    ),
}


def plain(code: str | None, kind: str | None) -> Plain:
    """Return the words for a code, or else for its family, or else for its kind."""
    usual = _KINDS.get(kind or "", _UNKNOWN)
    special = _CODES.get(code or "") or _CODES.get((code or "")[:4], usual)
    return usual._replace(headline=special) if isinstance(special, str) else special
